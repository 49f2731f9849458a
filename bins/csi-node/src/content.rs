//! From the issuer's answer to files.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_bus::issue::Content;
use keyrail_pki::{Authority, KeyType, Leaf, PrivateKey, Usage, bundle};
use keyrail_volume::{Notice, file_name::FileName, options::Options};
use secrecy::ExposeSecret;
use zeroize::Zeroizing;

const THROWAWAY_LIFETIME: Duration = Duration::from_secs(300);

pub struct File {
    pub name: FileName,
    pub bytes: Zeroizing<Vec<u8>>,
}

impl File {
    pub fn new(name: &FileName, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.clone(), bytes: Zeroizing::new(bytes.into()) }
    }
}

/// What a volume is made from.
pub struct Material {
    pub content: Content,
    pub key: Option<PrivateKey>,
}

impl Material {
    /// For a deleting Pod that the issuer cannot serve. The CA's key is dropped here, so nobody trusts it.
    pub fn self_signed(now: Timestamp) -> Result<Self, keyrail_pki::Error> {
        let not_after = now + THROWAWAY_LIFETIME;
        let authority = Authority::generate("Keyrail throwaway", KeyType::P256, now, not_after)?;
        let key = PrivateKey::generate(KeyType::P256)?;
        let leaf = authority.sign(&Leaf {
            public_key: &key.public_key(),
            common_name: "throwaway certificate for a deleting pod",
            domain_components: &[],
            addresses: &[],
            usage: Usage::Both,
            now,
            not_after,
        })?;
        let trust = vec![authority.certificate().clone()];
        let content = Content { chain: vec![leaf], trust, renewal: None, restart_at: None, warnings: Vec::new() };
        Ok(Self { content, key: Some(key) })
    }

    pub fn render(&self, options: &Options) -> Result<Vec<File>, Notice> {
        let (Content { chain, trust, .. }, names) = (&self.content, &options.pem_names);
        let unusable = |cause| Notice::new("BadAnswer", format_args!("the issuer's answer is unusable: {cause}"));
        if trust.is_empty() {
            return Err(unusable("it trusts no CA"));
        }
        let mut files = vec![File::new(&names.trust, bundle(trust))];
        if options.private_parts {
            let fits = |key: &&PrivateKey| chain.first().is_some_and(|leaf| *leaf.public_key() == key.public_key());
            let key = self.key.as_ref().filter(fits).ok_or_else(|| unusable("its certificate is for another key"))?;
            files.push(File::new(&names.certificate, bundle(chain)));
            files.push(File::new(&names.key, key.to_pem().expose_secret()));
        }
        Ok(files)
    }
}
