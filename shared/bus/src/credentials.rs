//! The files of a bus identity. They are read at each use, so a rotation needs no restart.

use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

/// The certificate and its key, in one file so that they are always read as a pair.
pub const IDENTITY: &str = "identity.pem";
/// The CA certificates that the NATS server is verified against.
pub const TRUST: &str = "ca.crt";
/// For csi-node: the public key that it seals to.
pub const ISSUER_KEY: &str = "issuer.pub";
/// For the issuer: the public key that it seals to when it asks for a keytab.
pub const KEYTAB_MAKER_KEY: &str = "keytab-maker.pub";
/// For the issuer: the shared secret that it shows to the keytab-maker.
pub const PASS: &str = "keytab-maker.pass";
/// For the keytab-maker: the passes that it accepts, one to a line.
pub const PASSES: &str = "issuer.passes";
/// For a responder to sealed questions: the key pairs that it opens them with, one to a line.
pub const SEALING_KEYS: &str = "sealing.keys";

/// A credentials file cannot be read, as happens until an issuer has written its Secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot read {} ({cause}): it comes from a Secret that the issuer writes, so check that an issuer runs", path.display())]
pub struct NoCredentials {
    path: PathBuf,
    cause: std::io::ErrorKind,
}

/// Blocks, but only on a small file in memory.
pub(crate) fn read(directory: &Path, file: &str) -> Result<Zeroizing<String>, NoCredentials> {
    let path = directory.join(file);
    std::fs::read_to_string(&path)
        .map(Zeroizing::new)
        .map_err(|error| NoCredentials {
            path,
            cause: error.kind(),
        })
}
