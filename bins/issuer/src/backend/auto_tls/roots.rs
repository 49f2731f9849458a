//! One object of `additionalTrustRoots`, or with the CAs of a server.

use keyrail_pki::{Certificate, Error, diagnosis, roots};
use keyrail_volume::Notice;

use super::class::AutoTls;
use crate::{
    backend::stored_files::left_out,
    watches::{ObjectData, ObjectRef},
};

/// Keys that end so are read, whatever they hold: Windows saves DER as `.crt` too.
const READ: [&str; 2] = ["crt", "der"];
/// Keys that end so were meant as roots, also if we cannot read them.
const MEANT: [&str; 4] = ["cer", "cert", "p7b", "p7c"];

#[derive(Default)]
pub struct Roots {
    /// In the order of their keys.
    pub certificates: Vec<Certificate>,
    /// Each key that holds roots which are not among them, and why.
    pub left_out: Vec<(String, String)>,
    /// The keys that hold something else.
    pub skipped: Vec<String>,
    /// The object's resource version.
    pub version: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("its key {key} holds no certificate that can be read: {cause}")]
pub struct UnreadableRoots {
    key: String,
    cause: String,
}

pub const NAME_RULE: &str = "a trust root's key ends in .crt or .der";

impl AutoTls {
    /// The CAs in a `serverCa`, or why it has none. The outer error says why that is not known.
    pub(super) fn cas_in(
        &self,
        source: &ObjectRef,
    ) -> Result<Result<Vec<Certificate>, String>, Notice> {
        Ok(match self.caches.roots.peek(source)?.as_deref() {
            Some(Ok(found)) if !found.certificates.is_empty() => Ok(found.certificates.clone()),
            Some(Ok(_)) => Err(format!("it holds no certificate, and {NAME_RULE}")),
            Some(Err(fault)) => Err(fault.to_string()),
            None => Err("it does not exist: create it".to_owned()),
        })
    }
}

impl Roots {
    pub fn read(object: ObjectData) -> Result<Self, UnreadableRoots> {
        let mut roots = Self {
            version: object.resource_version(),
            ..Self::default()
        };
        for (key, value) in object.data {
            let ending = key
                .rsplit('.')
                .next()
                .unwrap_or_default()
                .to_ascii_lowercase();
            match (READ.contains(&ending.as_str()), roots::Roots::read(&value)) {
                (true, Ok(found)) => {
                    roots.certificates.extend(found.trusted);
                    let left_out = left_out(&found.left_out).map(|what| (key, what));
                    roots.left_out.extend(left_out);
                }
                (true, Err(_)) => {
                    let cause = diagnosis::explain(&value, &Error::Certificate);
                    return Err(UnreadableRoots { key, cause });
                }
                // Reading it would trust whatever else the object holds, such as a client's chain.
                (false, found)
                    if found.as_ref().is_ok_and(|it| !it.trusted.is_empty())
                        || MEANT.contains(&ending.as_str()) =>
                {
                    roots
                        .left_out
                        .push((key, format!("is skipped: {NAME_RULE}")));
                }
                (false, _) => roots.skipped.push(key),
            }
        }
        Ok(roots)
    }
}
