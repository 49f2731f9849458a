//! Puts certificates in the order that TLS wants: each before the CA that signed it.

use x509_parser::prelude::{AuthorityKeyIdentifier, X509Certificate};

use crate::{
    Certificate,
    certificate::{authority_identifier, key_identifier},
};

/// Longer than any client follows. It bounds the work on a tenant's Secret.
const LONGEST: usize = 16;

/// The workload's own certificate, wherever it stands: the first that is no CA.
pub fn leaf(certificates: &[Certificate]) -> Option<&Certificate> {
    let is_leaf = |it: &&Certificate| !it.is_authority() && !it.is_self_signed();
    certificates.iter().find(is_leaf).or(certificates.first())
}

/// `start`, and then those of `candidates` that are above it, nearest first.
pub fn path<'a>(
    start: &'a Certificate,
    candidates: impl IntoIterator<Item = &'a Certificate> + Clone,
) -> Vec<&'a Certificate> {
    let mut path = vec![start];
    let mut top = start;
    while path.len() < LONGEST && !top.is_self_signed() {
        // Read once for all candidates, since one certificate can be huge.
        let Ok(parsed) = top.parsed() else {
            break;
        };
        let issuer = Issuer::of(&parsed);
        let is_parent =
            |it: &&Certificate| it.parsed().is_ok_and(|it| issuer.is(&it)) && !path.contains(it);
        let Some(parent) = candidates.clone().into_iter().find(is_parent) else {
            break;
        };
        path.push(parent);
        top = parent;
    }
    path
}

/// The [`path`] from the [`leaf`], and then any certificates that are not on it.
pub fn in_order(certificates: &[Certificate]) -> Vec<&Certificate> {
    let path = leaf(certificates).map_or(Vec::new(), |leaf| path(leaf, certificates));
    let others = certificates.iter().filter(|it| !path.contains(it));
    path.iter().copied().chain(others).collect()
}

/// What a certificate says of the CA that signed it.
pub(crate) struct Issuer<'a> {
    /// As text, since one name has several encodings.
    name: String,
    /// Every generation of a CA has the same name, and this tells them apart.
    identifier: Option<&'a AuthorityKeyIdentifier<'a>>,
}

impl<'a> Issuer<'a> {
    pub(crate) fn of(certificate: &'a X509Certificate<'_>) -> Self {
        Self {
            name: certificate.issuer().to_string(),
            identifier: authority_identifier(certificate),
        }
    }

    /// It checks no signature. That is for the client.
    pub(crate) fn is(&self, ca: &X509Certificate<'_>) -> bool {
        let is_identified = self.identifier.is_none_or(|wanted| {
            match (&wanted.key_identifier, key_identifier(ca)) {
                (Some(wanted), Some(found)) => wanted.0 == found,
                _ => wanted
                    .authority_cert_serial
                    .is_none_or(|it| it == ca.raw_serial()),
            }
        });
        is_identified && self.name.eq_ignore_ascii_case(&ca.subject().to_string())
    }
}
