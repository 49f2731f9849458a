//! Leaf certificates, written out as in RFC 5280.
//!
//! rcgen cannot write these: it keeps one value per name attribute, so it can neither put several
//! `DC`s in a subject nor repeat a corporate CA's subject as the issuer.

use std::net::IpAddr;

use jiff::Timestamp;
use keyrail_volume::address::Address;
use x509_parser::prelude::X509Certificate;
use yasna::{
    DERWriter, DERWriterSeq, Tag,
    models::{GeneralizedTime, ObjectIdentifier, UTCTime},
};

use crate::{
    CLOCK_SKEW, Certificate, Error, KeyType, PrivateKey, PublicKey, certificate::key_identifier,
    random_serial, x509_time,
};

mod oid {
    pub const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
    pub const DOMAIN_COMPONENT: &[u64] = &[0, 9, 2342, 19_200_300, 100, 1, 25];
    pub const SUBJECT_KEY_IDENTIFIER: &[u64] = &[2, 5, 29, 14];
    pub const KEY_USAGE: &[u64] = &[2, 5, 29, 15];
    pub const SUBJECT_ALT_NAME: &[u64] = &[2, 5, 29, 17];
    pub const BASIC_CONSTRAINTS: &[u64] = &[2, 5, 29, 19];
    pub const AUTHORITY_KEY_IDENTIFIER: &[u64] = &[2, 5, 29, 35];
    pub const EXTENDED_KEY_USAGE: &[u64] = &[2, 5, 29, 37];
    pub const SERVER_AUTH: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 1];
    pub const CLIENT_AUTH: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 2];
    pub const RSA_SHA256: &[u64] = &[1, 2, 840, 113_549, 1, 1, 11];
    pub const ECDSA_SHA256: &[u64] = &[1, 2, 840, 10045, 4, 3, 2];
    pub const ECDSA_SHA384: &[u64] = &[1, 2, 840, 10045, 4, 3, 3];
    pub const ECDSA_SHA512: &[u64] = &[1, 2, 840, 10045, 4, 3, 4];
    pub const ED25519: &[u64] = &[1, 3, 101, 112];
}

/// Which end of a TLS connection may present a certificate: its extended key usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// `serverAuth`.
    Server,
    /// `clientAuth`.
    Client,
    /// `serverAuth` and `clientAuth`.
    Both,
}

/// What goes into a certificate that [`Authority::sign`](crate::Authority::sign) makes.
#[derive(Debug)]
pub struct Leaf<'a> {
    /// The key to certify.
    pub public_key: &'a PublicKey,
    /// The subject's `CN`.
    pub common_name: &'a str,
    /// The subject's `DC` attributes, which follow the `CN`.
    pub domain_components: &'a [String],
    /// The subject alternative names.
    pub addresses: &'a [Address],
    /// Whether it is for a server, a client or both.
    pub usage: Usage,
    /// The time of issue. The certificate is valid from [`CLOCK_SKEW`] earlier.
    pub now: Timestamp,
    /// When it expires.
    pub not_after: Timestamp,
}

impl Leaf<'_> {
    pub(crate) fn signed_by(
        &self,
        issuer: &X509Certificate<'_>,
        key: &PrivateKey,
    ) -> Result<Certificate, Error> {
        self.check_names()?;
        let algorithm = signature_algorithm(key)?;
        let serial = random_serial()?;
        let validity = [
            x509_time(self.now - CLOCK_SKEW)?,
            x509_time(self.not_after)?,
        ];
        let key_identifier = self.public_key.identifier()?;
        let to_be_signed = yasna::construct_der(|der| {
            der.write_sequence(|der| {
                der.next()
                    .write_tagged(Tag::context(0), |version_3| version_3.write_u8(2));
                der.next().write_bigint_bytes(&serial, true);
                der.next().write_der(&algorithm);
                der.next().write_der(issuer.subject().as_raw());
                der.next().write_sequence(|der| {
                    validity
                        .into_iter()
                        .for_each(|time| write_time(der.next(), time))
                });
                der.next().write_sequence(|der| self.write_subject(der));
                der.next().write_der(&self.public_key.0);
                der.next().write_tagged(Tag::context(3), |der| {
                    der.write_sequence(|der| self.write_extensions(der, &key_identifier, issuer));
                });
            });
        });
        let signature = key.sign(&to_be_signed)?;
        Certificate::from_der(yasna::construct_der(|der| {
            der.write_sequence(|der| {
                der.next().write_der(&to_be_signed);
                der.next().write_der(&algorithm);
                der.next()
                    .write_bitvec_bytes(&signature, signature.len() * 8);
            });
        }))
    }

    /// The DER writer panics on an IA5String that is not ASCII.
    fn check_names(&self) -> Result<(), Error> {
        let dns_names = self.addresses.iter().filter_map(|address| match address {
            Address::Dns(name) | Address::Uri(name) => Some(name),
            Address::Ip(_) => None,
        });
        match dns_names
            .chain(self.domain_components)
            .find(|name| !name.is_ascii())
        {
            Some(name) => Err(Error::NotAscii(name.clone())),
            None => Ok(()),
        }
    }

    fn write_subject(&self, der: &mut DERWriterSeq<'_>) {
        write_attribute(der.next(), oid::COMMON_NAME, |der| {
            der.write_utf8_string(self.common_name)
        });
        for component in self.domain_components {
            write_attribute(der.next(), oid::DOMAIN_COMPONENT, |der| {
                der.write_ia5_string(component)
            });
        }
    }

    fn write_extensions(
        &self,
        der: &mut DERWriterSeq<'_>,
        key_identifier: &[u8],
        issuer: &X509Certificate<'_>,
    ) {
        write_extension(der, oid::BASIC_CONSTRAINTS, true, |not_a_ca| {
            not_a_ca.write_sequence(|_| {})
        });
        // Critical, as SPIFFE's X509-SVID demands.
        write_extension(der, oid::KEY_USAGE, true, |der| {
            match self.public_key.key_type() {
                // digitalSignature, and for RSA also keyEncipherment, which RFC 8813 forbids for EC
                // keys.
                Some(KeyType::P256 | KeyType::P384) | None => {
                    der.write_bitvec_bytes(&[0b1000_0000], 1)
                }
                Some(_) => der.write_bitvec_bytes(&[0b1010_0000], 3),
            }
        });
        let purposes: &[_] = match self.usage {
            Usage::Server => &[oid::SERVER_AUTH],
            Usage::Client => &[oid::CLIENT_AUTH],
            Usage::Both => &[oid::SERVER_AUTH, oid::CLIENT_AUTH],
        };
        write_extension(der, oid::EXTENDED_KEY_USAGE, false, |der| {
            der.write_sequence(|der| {
                purposes
                    .iter()
                    .for_each(|purpose| write_oid(der.next(), purpose))
            });
        });
        write_extension(der, oid::SUBJECT_KEY_IDENTIFIER, false, |der| {
            der.write_bytes(key_identifier)
        });
        write_extension(der, oid::AUTHORITY_KEY_IDENTIFIER, false, |der| {
            write_authority_identifier(der, issuer)
        });
        if !self.addresses.is_empty() {
            // Python's `cryptography` refuses it as critical, unless the subject is empty.
            write_extension(der, oid::SUBJECT_ALT_NAME, false, |der| {
                der.write_sequence(|der| {
                    self.addresses
                        .iter()
                        .for_each(|address| write_address(der.next(), address))
                });
            });
        }
    }
}

fn signature_algorithm(key: &PrivateKey) -> Result<Vec<u8>, Error> {
    let known = [
        (&rcgen::PKCS_RSA_SHA256, oid::RSA_SHA256),
        (&rcgen::PKCS_ECDSA_P256_SHA256, oid::ECDSA_SHA256),
        (&rcgen::PKCS_ECDSA_P384_SHA384, oid::ECDSA_SHA384),
        (&rcgen::PKCS_ECDSA_P521_SHA512, oid::ECDSA_SHA512),
        (&rcgen::PKCS_ED25519, oid::ED25519),
    ];
    let (_, oid) = known
        .into_iter()
        .find(|(known, _)| *known == key.pair().algorithm())
        .ok_or(Error::PrivateKey)?;
    Ok(yasna::construct_der(|der| {
        der.write_sequence(|der| {
            write_oid(der.next(), oid);
            if oid == oid::RSA_SHA256 {
                der.next().write_null();
            }
        });
    }))
}

pub(crate) fn write_oid(der: DERWriter<'_>, oid: &[u64]) {
    der.write_oid(&ObjectIdentifier::from_slice(oid));
}

fn write_time(der: DERWriter<'_>, time: time::OffsetDateTime) {
    if time.year() < 2050 {
        der.write_utctime(&UTCTime::from_datetime(time));
    } else {
        der.write_generalized_time(&GeneralizedTime::from_datetime(time));
    }
}

fn write_attribute(der: DERWriter<'_>, oid: &[u64], value: impl FnOnce(DERWriter<'_>)) {
    der.write_set(|der| {
        der.next().write_sequence(|der| {
            write_oid(der.next(), oid);
            value(der.next());
        });
    });
}

fn write_extension(
    der: &mut DERWriterSeq<'_>,
    oid: &[u64],
    critical: bool,
    value: impl FnOnce(DERWriter<'_>),
) {
    der.next().write_sequence(|der| {
        write_oid(der.next(), oid);
        if critical {
            der.next().write_bool(true);
        }
        der.next().write_bytes(&yasna::construct_der(value));
    });
}

/// Every generation of a CA has the same subject, so this is what tells verifiers which one signed.
fn write_authority_identifier(der: DERWriter<'_>, issuer: &X509Certificate<'_>) {
    der.write_sequence(|der| match key_identifier(issuer) {
        Some(identifier) => der
            .next()
            .write_tagged_implicit(Tag::context(0), |der| der.write_bytes(identifier)),
        // Only as a fallback: a serial number would tie the leaf to one issue of the CA's
        // certificate.
        None => {
            der.next().write_tagged_implicit(Tag::context(1), |der| {
                der.write_sequence(|der| {
                    der.next().write_tagged(Tag::context(4), |der| {
                        der.write_der(issuer.issuer().as_raw())
                    })
                });
            });
            der.next()
                .write_tagged_implicit(Tag::context(2), |der| der.write_bytes(issuer.raw_serial()));
        }
    });
}

fn write_address(der: DERWriter<'_>, address: &Address) {
    match address {
        Address::Dns(name) => {
            der.write_tagged_implicit(Tag::context(2), |der| der.write_ia5_string(name))
        }
        Address::Uri(uri) => {
            der.write_tagged_implicit(Tag::context(6), |der| der.write_ia5_string(uri))
        }
        Address::Ip(IpAddr::V4(ip)) => {
            der.write_tagged_implicit(Tag::context(7), |der| der.write_bytes(&ip.octets()))
        }
        Address::Ip(IpAddr::V6(ip)) => {
            der.write_tagged_implicit(Tag::context(7), |der| der.write_bytes(&ip.octets()))
        }
    }
}
