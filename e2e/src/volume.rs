use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use keyrail_pki::Certificate;
use serde_json::Value;

use crate::{openssl, uid};

/// A volume's directory, seen from its node.
#[derive(Clone, Debug)]
pub struct Volume(pub PathBuf);

impl Volume {
    pub(crate) fn under(kubelet: &Path, pod: &Value, directory: &str) -> Self {
        Self(kubelet.join(format!(
            "pods/{}/volumes/kubernetes.io~csi/{directory}/mount",
            uid(pod)
        )))
    }

    /// A volume of a real Pod on `node1`, by its inline name or its PersistentVolume's.
    pub fn of(pod: &Value, directory: &str) -> Self {
        Self::under(Path::new("/var/lib/kubelet"), pod, directory)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file))
            .unwrap_or_else(|error| panic!("cannot read {file} in {self:?}: {error}"))
    }

    /// What `ls` shows.
    pub fn listing(&self) -> Vec<String> {
        let names = fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut visible: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        visible.sort();
        visible
    }

    pub fn mode(&self, file: &str) -> u32 {
        fs::metadata(self.0.join(file)).unwrap().mode() & 0o7777
    }

    /// The mount table's lines for this directory.
    pub fn mounts(&self) -> Vec<String> {
        let table = fs::read_to_string("/proc/self/mounts").unwrap();
        table
            .lines()
            .filter(|line| line.split(' ').nth(1) == self.0.to_str())
            .map(str::to_owned)
            .collect()
    }

    pub fn openssl(&self, arguments: &str) -> Result<String> {
        openssl::run(&self.0, arguments)
    }

    pub fn leaf(&self) -> Certificate {
        Certificate::from_pem(self.read("tls.crt").as_bytes()).unwrap()
    }

    pub fn leaf_in_keystore(&self, password: &str) -> Certificate {
        let arguments = format!("pkcs12 -in keystore.p12 -passin pass:{password} -nokeys -clcerts");
        Certificate::from_pem(self.openssl(&arguments).unwrap().as_bytes()).unwrap()
    }

    pub fn trust(&self) -> Vec<Certificate> {
        Certificate::all_from_pem(self.read("ca.crt").as_bytes()).unwrap()
    }

    /// The identifier of the key that signed the certificate.
    pub fn signer(&self) -> String {
        self.openssl("x509 -in tls.crt -noout -ext authorityKeyIdentifier")
            .unwrap()
    }

    pub async fn until_renewed(&self) {
        let before = self.leaf();
        crate::until("a renewal", async || self.leaf() != before).await;
    }

    /// The certificate's alternative names, as OpenSSL prints them.
    pub fn names(&self) -> Vec<String> {
        let extension = self
            .openssl("x509 -in tls.crt -noout -ext subjectAltName")
            .unwrap();
        extension
            .lines()
            .skip(1)
            .flat_map(|line| line.trim().split(", "))
            .map(str::to_owned)
            .collect()
    }

    /// Whether the key fits the certificate, and the certificate verifies against `ca.crt`.
    pub fn check(&self) -> Result<()> {
        let (of_key, of_leaf) = (
            self.openssl("pkey -in tls.key -pubout")?,
            self.openssl("x509 -in tls.crt -noout -pubkey")?,
        );
        ensure!(
            of_key == of_leaf,
            "the key and the certificate in {self:?} do not match"
        );
        self.openssl("verify -no-CApath -no-CAstore -partial_chain -CAfile ca.crt -untrusted tls.crt tls.crt").map(drop)
    }

    /// Checks that this is what a deleting Pod gets: whole, short-lived, and on a key that costs
    /// nothing to make.
    pub fn assert_throwaway(&self) {
        self.check().unwrap();
        assert!(
            self.openssl("x509 -in tls.crt -noout -text")
                .unwrap()
                .contains("NIST CURVE: P-256")
        );
        assert!(
            self.leaf().not_after() <= jiff::Timestamp::now() + jiff::SignedDuration::from_mins(5)
        );
    }
}
