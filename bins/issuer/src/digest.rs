//! A short hash for telling versions apart.

use aws_lc_rs::digest::{Context, SHA256};

pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(&part.as_ref().len().to_be_bytes());
        digest.update(part.as_ref());
    }
    hex::encode(&digest.finish().as_ref()[..16])
}
