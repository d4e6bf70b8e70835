cmake_minimum_required(VERSION 3.26)
project(anyattn_c_example LANGUAGES C)

find_package(anyattn REQUIRED)

add_executable(attention attention.c)
target_link_libraries(attention PRIVATE anyattn::anyattn m)
set_target_properties(attention PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(attention PRIVATE -Wall -Wextra -pedantic-errors)

enable_testing()
add_test(NAME attention COMMAND attention)
