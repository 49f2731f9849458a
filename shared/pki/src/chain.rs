//! Puts certificates in the order that TLS wants: each before the CA that signed it.

use std::cmp::Reverse;

use jiff::Timestamp;
use x509_parser::prelude::{AuthorityKeyIdentifier, X509Certificate};

use crate::{
    Certificate,
    certificate::{authority_identifier, key_identifier},
};

/// Longer than any client follows. It bounds the work on a tenant's Secret.
const LONGEST: usize = 16;
/// How many certificates have their parents looked for, over all the paths that are tried.
const MOST_STEPS: usize = 2 * LONGEST;

/// The workload's own certificate, wherever it stands: the first that is no CA.
pub fn leaf(certificates: &[Certificate]) -> Option<&Certificate> {
    let is_leaf = |it: &&Certificate| !it.is_authority() && !it.is_self_signed();
    certificates.iter().find(is_leaf).or(certificates.first())
}

/// `start`, and then those of `candidates` that are above it, nearest first. Where a CA was issued
/// more than once, this is the path that is valid for longest.
pub fn path<'a>(
    start: &'a Certificate,
    candidates: impl IntoIterator<Item = &'a Certificate>,
) -> Vec<&'a Certificate> {
    best(paths(start, candidates)).unwrap_or_else(|| vec![start])
}

/// The same, but it ends at `anchor`, which need not be a root. `None` if that is not above `start`.
pub fn path_to<'a>(
    anchor: &'a Certificate,
    start: &'a Certificate,
    candidates: impl IntoIterator<Item = &'a Certificate>,
) -> Option<Vec<&'a Certificate>> {
    // A root that was issued again with the same key is the same signer.
    let is_twin = start.public_key() == anchor.public_key() && start.subject() == anchor.subject();
    if is_twin {
        return Some(vec![anchor]);
    }
    let up_to_anchor = |mut path: Vec<&'a Certificate>| {
        path.truncate(path.iter().position(|it| *it == anchor)? + 1);
        Some(path)
    };
    let all = paths(start, [anchor].into_iter().chain(candidates));
    best(all.into_iter().filter_map(up_to_anchor))
}

/// When the first of them expires.
pub fn expiry(path: &[&Certificate]) -> Timestamp {
    let times = path.iter().map(|it| it.not_after());
    times.min().unwrap_or(Timestamp::MAX)
}

/// Of paths that end together, the first, since whoever supplied them may have chosen their order.
fn best<'a>(paths: impl IntoIterator<Item = Vec<&'a Certificate>>) -> Option<Vec<&'a Certificate>> {
    paths.into_iter().min_by_key(|path| Reverse(expiry(path)))
}

/// The ways up from `start`, each as far as it leads.
pub(crate) fn paths<'a>(
    start: &'a Certificate,
    candidates: impl IntoIterator<Item = &'a Certificate>,
) -> Vec<Vec<&'a Certificate>> {
    let candidates = Vec::from_iter(candidates);
    let (mut open, mut done) = (vec![vec![start]], Vec::new());
    for _ in 0..MOST_STEPS {
        let Some(path) = open.pop() else {
            break;
        };
        let mut parents = match path.last().filter(|_| path.len() < LONGEST) {
            Some(top) => parents(top, &candidates),
            None => Vec::new(),
        };
        // Another issue of a CA that is on the path already would only lead round in a circle.
        parents.retain(|it| {
            path.iter()
                .all(|below| below.public_key() != it.public_key())
        });
        parents.truncate(MOST_STEPS);
        open.extend(parents.iter().rev().map(|it| [&path[..], &[it]].concat()));
        done.extend(parents.is_empty().then_some(path));
    }
    done
}

fn parents<'a>(child: &Certificate, candidates: &[&'a Certificate]) -> Vec<&'a Certificate> {
    // Read once for all candidates, since one certificate can be huge.
    let Some(parsed) = child.parsed().ok().filter(|_| !child.is_self_signed()) else {
        return Vec::new();
    };
    let issuer = Issuer::of(&parsed);
    let is_parent = |it: &&Certificate| it.parsed().is_ok_and(|it| issuer.is(&it));
    candidates.iter().copied().filter(is_parent).collect()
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
