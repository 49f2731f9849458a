//! What a running Pod finds in its volume.

use std::{fs, rc::Rc};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use keyrail_pki::{Certificate, PrivateKey};
use keyrail_runtime::clock;
use x509_parser::parse_x509_certificate;

use crate::{audit::Audit, kubelet::Pod};

pub struct Files {
    /// The certificate or keystore comes first.
    pub contents: Vec<Vec<u8>>,
    /// Of the certificate.
    pub first_seen: Timestamp,
    pub expires_at: Timestamp,
    /// `None` for a keystore, which is not opened.
    pub trust: Option<Trust>,
}

pub struct Trust {
    pub signer: Certificate,
    pub bundle: Vec<Certificate>,
}

impl Files {
    /// Fails unless the files are whole, belong together, and name the Pod's Service.
    pub fn of(pod: &Pod, audit: &Audit) -> Result<Rc<Self>> {
        let names = match pod.workload.has_keystore {
            true => &["keystore.p12", "truststore.p12"][..],
            false => &["tls.crt", "tls.key", "ca.crt"],
        };
        let target = pod.target();
        let read = |name: &&str| fs::read(target.join(name)).with_context(|| format!("no {name}"));
        let contents = names.iter().map(read).collect::<Result<Vec<_>>>()?;
        if let Some(known) = pod
            .files
            .borrow()
            .as_ref()
            .filter(|it| it.contents == contents)
        {
            return Ok(known.clone());
        }
        let (expires_at, trust) = match contents.as_slice() {
            [certificate, key, bundle] => {
                let leaf = Certificate::from_pem(certificate)?;
                let key = PrivateKey::from_pem(key)?.public_key();
                ensure!(
                    *leaf.public_key() == key,
                    "the key is not the certificate's"
                );
                let names: Vec<_> = leaf.names().iter().map(ToString::to_string).collect();
                ensure!(names == [pod.workload.host()], "it is named {names:?}");
                (leaf.not_after(), Some(Trust::of(&leaf, bundle)?))
            }
            _ => (
                audit.last_expiry(&pod.uid).context("no audit record")?,
                None,
            ),
        };
        let same = pod.files.take().filter(|it| it.contents[0] == contents[0]);
        let files = Rc::new(Self {
            contents,
            first_seen: same.map_or_else(clock::now, |it| it.first_seen),
            expires_at,
            trust,
        });
        pod.files.replace(Some(files.clone()));
        Ok(files)
    }

    pub fn is_valid(&self) -> bool {
        clock::now() <= self.expires_at
    }
}

impl Trust {
    fn of(leaf: &Certificate, bundle: &[u8]) -> Result<Self> {
        let bundle = Certificate::all_from_pem(bundle)?;
        let (_, leaf) = parse_x509_certificate(leaf.der())?;
        let signer = bundle.iter().find(|ca| {
            parse_x509_certificate(ca.der())
                .is_ok_and(|(_, ca)| leaf.verify_signature(Some(ca.public_key())).is_ok())
        });
        let signer = signer.context("its own ca.crt does not verify it")?.clone();
        Ok(Self { signer, bundle })
    }
}
