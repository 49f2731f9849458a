//! What a running Pod's program has read from its volume.

use std::{fs, rc::Rc};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use keyrail_pki::{Certificate, PrivateKey};
use keyrail_runtime::clock;
use x509_parser::parse_x509_certificate;

use crate::{audit::Audit, kubelet::Pod, workload::Program};

pub struct Files {
    /// The certificate or keystore comes first.
    pub contents: Vec<Vec<u8>>,
    /// Of the certificate.
    pub first_seen: Timestamp,
    pub expires_at: Timestamp,
    /// `None` for a keystore, which is not opened, and for content with no certificate.
    pub trust: Option<Trust>,
}

pub struct Trust {
    pub signer: Certificate,
    pub bundle: Vec<Certificate>,
}

impl Files {
    /// Lets the program read what it reads at each step. Fails unless what it then holds is whole,
    /// belongs together, and names the Pod's Service.
    pub fn of(pod: &Pod, audit: &Audit) -> Result<Rc<Self>> {
        let (target, names, held) = (
            pod.target(),
            pod.workload.file_names(),
            pod.files.borrow().clone(),
        );
        let read = |(position, name): (usize, &&str)| {
            let on_disk = || fs::read(target.join(name)).with_context(|| format!("no {name}"));
            let Some(old) = held.as_ref().map(|it| it.contents[position].clone()) else {
                return on_disk();
            };
            match pod.workload.program {
                Program::Rereads => on_disk(),
                Program::RereadsKey if position == 0 || position + 1 < names.len() => on_disk(),
                Program::BesideSidecar => on_disk().map(|_| old),
                _ => Ok(old),
            }
        };
        let contents = names
            .iter()
            .enumerate()
            .map(read)
            .collect::<Result<Vec<_>>>()?;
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
                // A program that is only warned may hold trust that its own certificate has left.
                let trust = Trust::of(&leaf, bundle);
                let is_excused =
                    pod.workload.program == Program::RereadsKey && !pod.workload.may_be_restarted();
                (
                    leaf.not_after(),
                    if is_excused { trust.ok() } else { Some(trust?) },
                )
            }
            _ if !pod.workload.backend.expires() => (Timestamp::MAX, None),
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
