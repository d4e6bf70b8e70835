//! Attention from Rust, on the CPU, checked against the plain formula. It needs no crate:
//!
//!     rustc --edition 2021 attention.rs -L PREFIX/lib -C link-arg=-Wl,-rpath,PREFIX/lib
//!
//! It declares only what it calls. bindgen can write the whole of `anyattn/c_api.h`.

use std::ffi::{c_void, CStr};
use std::mem::{size_of, zeroed};
use std::os::raw::c_char;
use std::ptr::{null, null_mut};

#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Forward {
    struct_size: usize,
    q: *const DLTensor,
    k: *const DLTensor,
    v: *const DLTensor,
    out: *const DLTensor,
    lse: *const DLTensor,
    max: *const DLTensor,
    options: *const c_void,
}

#[repr(C)]
struct Context {
    struct_size: usize,
    stream: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    threads: i64,
    cancel: Option<extern "C" fn(*mut c_void) -> i32>,
    cancel_data: *mut c_void,
}

#[link(name = "anyattn")]
extern "C" {
    fn anyattn_last_error() -> *const c_char;
    fn anyattn_plan(call: &Forward, target: *const c_char, plan: &mut *mut c_void) -> i32;
    fn anyattn_plan_workspace_bytes(plan: *const c_void, bytes: &mut usize) -> i32;
    fn anyattn_run(plan: *const c_void, call: &Forward, context: &Context) -> i32;
    fn anyattn_plan_destroy(plan: *mut c_void);
}

fn check(status: i32) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(anyattn_last_error()) }.to_string_lossy().into_owned()),
    }
}

struct Plan(*mut c_void);

impl Drop for Plan {
    fn drop(&mut self) {
        unsafe { anyattn_plan_destroy(self.0) }
    }
}

#[repr(align(16))]
#[derive(Clone)]
struct Aligned {
    _bytes: [u8; 16],
}

const DIM: usize = 48;
type Row = [f32; DIM];

/// One head: [tokens, 1, DIM], in float32 on the CPU.
fn tensor(data: *const Row, shape: &[i64; 3]) -> DLTensor {
    DLTensor {
        data: data as *mut c_void,
        device_type: 1, // kDLCPU
        device_id: 0,
        ndim: 3,
        code: 2, // kDLFloat
        bits: 32,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: null(),
        byte_offset: 0,
    }
}

fn attention(q: &[Row], k: &[Row], v: &[Row]) -> Result<Vec<Row>, String> {
    let mut out = vec![[0.0; DIM]; q.len()];
    let shapes = [q, k, v].map(|x| [x.len() as i64, 1, DIM as i64]);
    let tensors = [
        tensor(q.as_ptr(), &shapes[0]),
        tensor(k.as_ptr(), &shapes[1]),
        tensor(v.as_ptr(), &shapes[2]),
        tensor(out.as_mut_ptr(), &shapes[0]),
    ];
    let call = Forward {
        struct_size: size_of::<Forward>(),
        q: &tensors[0],
        k: &tensors[1],
        v: &tensors[2],
        out: &tensors[3],
        ..unsafe { zeroed() }
    };
    let mut plan = Plan(null_mut());
    check(unsafe { anyattn_plan(&call, null(), &mut plan.0) })?;

    let mut context = Context { struct_size: size_of::<Context>(), ..unsafe { zeroed() } };
    check(unsafe { anyattn_plan_workspace_bytes(plan.0, &mut context.workspace_bytes) })?;
    let mut workspace = vec![Aligned { _bytes: [0; 16] }; context.workspace_bytes / 16 + 1];
    context.workspace = workspace.as_mut_ptr().cast();
    check(unsafe { anyattn_run(plan.0, &call, &context) })?;
    Ok(out)
}

fn plain_formula(query: &Row, k: &[Row], v: &[Row]) -> Row {
    let score = |key: &Row| query.iter().zip(key).map(|(x, y)| x * y).sum::<f32>();
    let weights: Vec<f32> = k.iter().map(|key| (score(key) / (DIM as f32).sqrt()).exp()).collect();
    let total: f32 = weights.iter().sum();
    std::array::from_fn(|d| weights.iter().zip(v).map(|(w, row)| w * row[d]).sum::<f32>() / total)
}

fn main() -> Result<(), String> {
    let rows = |count: usize, step: f32| -> Vec<Row> {
        (0..count).map(|i| std::array::from_fn(|d| (((i + 1) * d) as f32 * step).sin())).collect()
    };
    let (q, k, v) = (rows(30, 0.7), rows(100, 1.3), rows(100, 2.9));
    for (query, found) in q.iter().zip(attention(&q, &k, &v)?) {
        let wanted = plain_formula(query, &k, &v);
        assert!(found.iter().zip(wanted).all(|(x, y)| (x - y).abs() < 2e-5));
    }
    println!("matches the plain formula");
    println!("with too few values: {}", attention(&q, &k, &v[1..]).unwrap_err());
    Ok(())
}
