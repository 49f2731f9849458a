//! Certificates and keys as a volume's files.

use keyrail_volume::{
    File,
    options::{Format, Output, Password},
};
use secrecy::ExposeSecret;

use crate::{Certificate, Error, PrivateKey, bundle, pkcs12};

pub struct Tls<'a> {
    pub trust: &'a [Certificate],
    /// The leaf first.
    pub chain: &'a [Certificate],
    pub key: Option<&'a PrivateKey>,
}

impl Tls<'_> {
    /// PKCS#12 if `output` asks for that, and else PEM. The trust comes first.
    pub fn files(
        &self,
        output: &Output,
        Password(password): &Password,
    ) -> Result<Vec<File>, Error> {
        let format = output
            .format
            .filter(|format| *format == Format::TlsPkcs12)
            .unwrap_or(Format::TlsPem);
        let fits = |key: &&PrivateKey| {
            self.chain
                .first()
                .is_some_and(|leaf| *leaf.public_key() == key.public_key())
        };
        let key = || self.key.filter(fits).ok_or(Error::KeyMismatch);
        let file = |(position, name)| {
            Ok(match (format, position) {
                (Format::TlsPkcs12, 0) => File::new(name, pkcs12::truststore(self.trust, password)),
                (Format::TlsPkcs12, _) => {
                    let roots = self.trust.iter().filter(|root| !self.chain.contains(root));
                    File::key(
                        name,
                        pkcs12::keystore(
                            key()?,
                            &Vec::from_iter(self.chain.iter().chain(roots)),
                            password,
                        )?,
                    )
                }
                (_, 0) => File::new(name, bundle(self.trust)),
                (_, 1) => File::new(name, bundle(self.chain)),
                (_, _) => File::key(name, key()?.to_pem().expose_secret()),
            })
        };
        output
            .file_names(format)
            .iter()
            .enumerate()
            .map(file)
            .collect()
    }
}
