//! From the issuer's answer to files.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_api::summary::CertificateSummary;
use keyrail_messages::issue::{Body, Content, Revision, Times};
use keyrail_node::issuer::Issued;
use keyrail_pki::{Authority, Certificate, KeyType, Leaf, PrivateKey, Usage, chain, files::Tls};
use keyrail_volume::{
    File, FileRole, Notice, Reason,
    file_name::FileName,
    options::{Format, Options, Output, Password, PasswordSource, RenewalMode},
};

use crate::volumes::{Filling, Record, certificate};

const THROWAWAY_LIFETIME: Duration = Duration::from_secs(300);

/// For a deleting Pod that the issuer cannot serve. The CA's key is dropped here, so nobody trusts
/// it.
pub fn self_signed(
    options: &Options,
    mode: Option<RenewalMode>,
    now: Timestamp,
) -> Result<Issued, keyrail_pki::Error> {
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
    let password = if let PasswordSource::Typed(typed) = &options.output.password {
        typed.clone()
    } else {
        Password::default()
    };
    let body = Body::Certificate {
        chain: vec![leaf],
        trust: vec![authority.certificate().clone()],
        password,
    };
    let content = Content {
        body,
        renewal: mode.into(),
        mode,
        revision: Revision::default(),
        times: Times::default(),
        warnings: Vec::new(),
    };
    Ok(Issued {
        content,
        key: Some(key),
        permit: None,
    })
}

/// Makes the files, and notes their class, mode, times, revision, trust and certificate in `record`.
pub fn files(issued: &Issued, options: &Options, record: &mut Record) -> Result<Filling, Notice> {
    let unusable = |cause: &dyn std::fmt::Display| {
        Notice::new(
            Reason::BadAnswer,
            format_args!("the issuer's answer is unusable: {cause}"),
        )
    };
    let (files, trust) = match &issued.content.body {
        Body::Certificate { trust, .. } if trust.is_empty() => {
            return Err(unusable(&"it trusts no CA"));
        }
        Body::Files(files) if files.is_empty() => return Err(unusable(&"it has no files")),
        Body::Files(files) => (files.clone(), None),
        Body::Certificate {
            chain,
            trust,
            password,
        } => {
            let files = Tls {
                trust,
                chain,
                key: issued.key.as_ref(),
            }
            .files(&options.output, password);
            // With a password that can change, the same trust need not make the same file.
            let is_fixed = matches!(options.output.password, PasswordSource::Typed(_));
            (
                files.map_err(|error| unusable(&error))?,
                is_fixed.then(|| trust.iter().map(Certificate::fingerprint).collect()),
            )
        }
    };
    record.class = Some(options.class.clone());
    record.mode = issued.content.mode.or(options.renewal);
    record.times = issued.content.times;
    record.revision = issued.content.revision.clone();
    record.trust = trust;
    record.certificate = certificate_in(&issued.content.body);
    let trust_file = options
        .output
        .file_name(options.output.expected_format(), FileRole::Public);
    Ok(Filling {
        files,
        key_access: options.output.key_access,
        trust_file,
        ..Filling::default()
    })
}

/// The public file alone. `None` if its password is in a Secret, and not `from_secret`.
pub fn trust_file(
    trust: &[Certificate],
    output: &Output,
    from_secret: Option<Password>,
) -> Option<File> {
    let password = match &output.password {
        PasswordSource::Typed(typed) => typed.clone(),
        _ if output.format == Some(Format::TlsPkcs12) => from_secret?,
        PasswordSource::Secret { .. } => Password::default(),
    };
    let (chain, key) = (&[], None);
    let mut public = output.clone();
    public.private_parts = false;
    let files = Tls { trust, chain, key }.files(&public, &password);
    files.ok()?.pop().filter(|_| !trust.is_empty())
}

fn certificate_in(body: &Body) -> Option<CertificateSummary> {
    match body {
        Body::Certificate { chain, .. } => chain.first().map(certificate::summary),
        Body::Files(files) => {
            let leaf = files
                .iter()
                .find(|file| Format::role_of(file.name.top()) == Some(FileRole::Certificate))?;
            chain::leaf(&Certificate::all_from_pem(&leaf.bytes).ok()?).map(certificate::summary)
        }
    }
}

pub fn overwritten(name: &FileName) -> Notice {
    let fix = "to keep a change, make it in a copy outside the volume";
    Notice::new(
        Reason::FileOverwritten,
        format_args!("{name} had been changed in the Pod, and was replaced: {fix}"),
    )
}
