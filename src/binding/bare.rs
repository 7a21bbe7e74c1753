//! A JS function with no arguments, no `this` and no result.
//!
//! A napi-rs method checks its receiver's type tag and tracks its borrows, which takes longer than a check in
//! memory. This costs one call into Node-API.

use napi::bindgen_prelude::{FromNapiValue, Function};
use napi::{Env, Error, JsError, Result, check_status, sys};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

unsafe extern "C" fn call<F: Fn(Env) -> Result<()>>(
    env: sys::napi_env,
    info: sys::napi_callback_info,
) -> sys::napi_value {
    let mut body = null_mut();
    // SAFETY: the function's data is the box from `function`, which lives until the function is collected.
    unsafe {
        if sys::napi_get_cb_info(env, info, null_mut(), null_mut(), null_mut(), &mut body)
            == sys::Status::napi_ok
        {
            let outcome = catch_unwind(AssertUnwindSafe(|| (*body.cast::<F>())(Env::from_raw(env))));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::from_reason("an internal error"))) {
                JsError::from(error).throw_into(env);
            }
        }
    }
    null_mut()
}

unsafe extern "C" fn free<F>(_: sys::napi_env, body: *mut c_void, _: *mut c_void) {
    // SAFETY: this is the box from `function`, and a finalizer runs once.
    drop(unsafe { Box::from_raw(body.cast::<F>()) });
}

pub fn function<F: Fn(Env) -> Result<()> + 'static>(env: &Env, body: F) -> Result<Function<'_, (), ()>> {
    let (env, body, mut function) = (env.raw(), Box::into_raw(Box::new(body)).cast(), null_mut());
    // SAFETY: `env` is this thread's, and both callbacks are made for the type in the box.
    unsafe {
        check_status!(sys::napi_create_function(
            env,
            c"bare".as_ptr(),
            4,
            Some(call::<F>),
            body,
            &mut function
        ))?;
        check_status!(sys::napi_add_finalizer(env, function, body, Some(free::<F>), null_mut(), null_mut()))?;
        Function::from_napi_value(env, function)
    }
}
