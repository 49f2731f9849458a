//! Takes the last chance out of a run: the order of hash maps and of `select!`.
//!
//! The standard library seeds its hashers through the C function `getrandom`, and tokio seeds
//! itself from a hasher. Neither can be given a seed, so this program has its own `getrandom`.

use std::{ffi::c_uint, sync::Mutex};

use fastrand::Rng;

static SOURCE: Mutex<Rng> = Mutex::new(Rng::with_seed(0));

/// Call it before the first hash map is made.
pub fn seed(seed: u64) {
    SOURCE.lock().unwrap().seed(seed);
}

/// # Safety
///
/// `buffer` must be valid for writes of `length` bytes, as for the C library's function.
#[expect(unsafe_code, reason = "it replaces a function of the C library")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: c_uint) -> isize {
    let mut source = SOURCE.lock().unwrap();
    for index in 0..length {
        // SAFETY: the caller vouches for every byte below `length`.
        unsafe { buffer.add(index).write(source.u8(..)) };
    }
    length.cast_signed()
}
