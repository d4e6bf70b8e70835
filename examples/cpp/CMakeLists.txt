cmake_minimum_required(VERSION 3.20)
project(anyattn_example LANGUAGES CXX)

find_package(anyattn REQUIRED)

add_executable(forward forward.cpp)
target_link_libraries(forward PRIVATE anyattn::anyattn)

enable_testing()
add_test(NAME forward COMMAND forward)
