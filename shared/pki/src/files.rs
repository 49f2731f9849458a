//! Certificates and keys as a volume's files.

use keyrail_volume::{
    File, FileRole,
    file_name::FileName,
    options::{Format, Output, Password},
};
use secrecy::ExposeSecret;

use crate::{Certificate, Error, PrivateKey, bundle, chain, pkcs12};

/// What a TLS volume holds, before it is put into a format.
pub struct Tls<'a> {
    /// The trust bundle: the CAs that peers are verified against.
    pub trust: &'a [Certificate],
    /// The workload's certificate and its intermediates. A keystore or combined file has them in
    /// order, whatever their order here.
    pub chain: &'a [Certificate],
    /// The key of that certificate. It may be `None` if only the public file is wanted.
    pub key: Option<&'a PrivateKey>,
}

impl Tls<'_> {
    /// The volume's files, the public one first: PKCS#12 if `output` asks for that, and else PEM.
    pub fn files(
        &self,
        output: &Output,
        Password(password): &Password,
    ) -> Result<Vec<File>, Error> {
        let format = output
            .format
            .filter(|format| *format == Format::TlsPkcs12)
            .unwrap_or(Format::TlsPem);
        let file = |(role, name): &(FileRole, FileName)| {
            Ok(match (role, format) {
                (FileRole::Public, Format::TlsPkcs12) => {
                    File::new(name, pkcs12::truststore(self.trust, password))
                }
                (FileRole::Public, _) => File::new(name, bundle(self.trust)),
                (FileRole::Certificate, _) => File::new(name, bundle(self.chain)),
                (FileRole::Key, Format::TlsPkcs12) => {
                    // Node.js sends every certificate of its keystore in each handshake.
                    let (key, leaf) = self.own()?;
                    let path = chain::path(leaf, self.chain.iter().chain(self.trust));
                    File::key(name, pkcs12::keystore(key, &path, password)?)
                }
                (FileRole::Key, _) => File::key(name, self.own()?.0.to_pem().expose_secret()),
                (FileRole::Combined, _) => self.combined(name)?,
            })
        };
        output.files(format).iter().map(file).collect()
    }

    /// One PEM file with the certificate, its intermediates and its key, as haproxy wants.
    pub fn combined(&self, name: &FileName) -> Result<File, Error> {
        let (key, leaf) = self.own()?;
        let path = bundle(chain::path(leaf, self.chain));
        Ok(File::key(
            name,
            [&path, key.to_pem().expose_secret()].concat(),
        ))
    }

    /// The key, and the certificate that it belongs to.
    fn own(&self) -> Result<(&PrivateKey, &Certificate), Error> {
        let key = self.key.ok_or(Error::KeyMismatch)?;
        let public_key = key.public_key();
        let leaf = self.chain.iter().find(|it| *it.public_key() == public_key);
        Ok((key, leaf.ok_or(Error::KeyMismatch)?))
    }
}
