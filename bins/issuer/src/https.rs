//! The client for servers that a class names. It follows no redirect, bounds each answer, and puts
//! its failures in words.

use std::{error::Error, io, iter::successors, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, request};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use keyrail_pki::Certificate;
use keyrail_spiffe::SpiffeId;
use keyrail_volume::address::Address;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs::default_provider},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

const TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_QUOTE: usize = 300;

/// Why there is no answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

/// Who must be at the other end.
pub struct Peer<'a> {
    /// `None` for the public roots.
    pub cas: Option<&'a [Certificate]>,
    /// If set, this identifies it, and not its name.
    pub spiffe_id: Option<&'a SpiffeId>,
    /// In place of the URL's host.
    pub name: Option<&'a ServerName<'static>>,
}

impl<'a> Peer<'a> {
    pub fn named(cas: Option<&'a [Certificate]>) -> Self {
        Self {
            cas,
            spiffe_id: None,
            name: None,
        }
    }

    fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        match self.cas {
            Some(cas) => roots.add_parsable_certificates(cas.iter().map(|ca| ca.der().into())),
            None => {
                roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.to_vec())
            }
        };
        roots
    }
}

pub struct Client(legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Client {
    pub fn new(peer: &Peer<'_>) -> Result<Self, Unreachable> {
        let provider = Arc::new(default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| unreachable(&error))?;
        let roots = peer.roots();
        let tls = match peer.spiffe_id.cloned() {
            None => tls.with_root_certificates(roots),
            Some(id) => tls
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(BySpiffeId {
                    id,
                    roots,
                    algorithms,
                })),
        };
        let mut connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.with_no_client_auth())
            .https_only();
        if let Some(name) = peer.name {
            connector =
                connector.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
        }
        let connector = connector.enable_http1().build();
        Ok(Self(
            legacy::Client::builder(TokioExecutor::new()).build(connector),
        ))
    }

    /// An answer of over `largest` bytes is an error.
    pub async fn send(
        &self,
        request: request::Builder,
        body: String,
        largest: usize,
    ) -> Result<Response<Bytes>, Unreachable> {
        let exchange = async {
            let (head, body) = self
                .0
                .request(request.body(body.into())?)
                .await?
                .into_parts();
            let body = Limited::new(body, largest).collect().await?;
            Ok::<_, Box<dyn Error + Send + Sync>>(Response::from_parts(head, body.to_bytes()))
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Unreachable(format!(
                "its answer is over {} KiB",
                largest >> 10
            ))),
            Ok(outcome) => outcome.map_err(|error| unreachable(&*error)),
            Err(_) => Err(Unreachable(format!("no answer in {TIMEOUT:?}"))),
        }
    }
}

/// Checks the chain as for any server, and then the ID where others check the host name.
#[derive(Debug)]
struct BySpiffeId {
    id: SpiffeId,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for BySpiffeId {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        verify_server_cert_signed_by_trust_anchor(
            &leaf.try_into()?,
            &self.roots,
            chain,
            now,
            self.algorithms.all,
        )?;
        let leaf = Certificate::from_der(leaf.to_vec()).or(Err(CertificateError::BadEncoding))?;
        let uris = leaf
            .names()
            .into_iter()
            .filter(|it| matches!(it, Address::Uri(_)));
        let found = match &Vec::from_iter(uris.map(|it| it.to_string()))[..] {
            [id] if *id == self.id.to_string() => return Ok(ServerCertVerified::assertion()),
            [] => "no SPIFFE ID".to_owned(),
            others => others.join(" and "),
        };
        Err(rustls::Error::General(format!(
            "its certificate has {found}, where spiffeId is {}",
            self.id
        )))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Only the innermost error says anything.
fn unreachable(error: &(dyn Error + 'static)) -> Unreachable {
    // An I/O error does not count what it wraps as its source.
    let causes = successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            Some(error) => Some(error.get_ref()?),
            None => error.source(),
        }
    });
    let innermost = causes.last().unwrap_or(error);
    Unreachable(match innermost.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(fault)) => of_certificate(fault),
        Some(rustls::Error::General(cause)) => quote(cause),
        _ => quote(&innermost.to_string()),
    })
}

/// rustls has only the names of most of these.
fn of_certificate(fault: &CertificateError) -> String {
    use CertificateError as It;
    let what = match fault {
        It::NotValidForNameContext { .. } => return quote(&fault.to_string()),
        // rustls would add the time, which makes each failure news.
        It::ExpiredContext { .. } => "has expired",
        It::NotValidYetContext { .. } => "is not valid yet: check the clocks",
        It::UnknownIssuer | It::BadSignature => "is not from a CA in serverCa",
        It::Other(other) if other.to_string().contains("CaUsedAsEndEntity") => {
            "is marked as a CA, as `openssl req -x509` does by default: make it again with \
             `-addext basicConstraints=CA:FALSE` and a subjectAltName"
        }
        _ => "is not fit for a server: see what `openssl s_client` says of it",
    };
    format!("its certificate {what}")
}

/// As one short line, for a condition.
pub fn quote(text: &str) -> String {
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    line.chars().take(LONGEST_QUOTE).collect()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use keyrail_pki::{Authority, KeyType, Leaf, PrivateKey, Usage};
    use keyrail_volume::duration::DAY;

    use super::*;

    #[test]
    fn a_server_needs_its_one_id_from_a_known_ca_and_is_told_in_words_what_it_lacks() {
        const ID: &str = "spiffe://partner.example/spire/server";
        let now = Timestamp::now();
        let [ca, other] = ["ca", "other"]
            .map(|name| Authority::generate(name, KeyType::P256, now, now + DAY).unwrap());
        let leaf = |ca: &Authority, ids: &[&str]| {
            let addresses = Vec::from_iter(ids.iter().map(|it| Address::Uri((*it).to_owned())));
            let leaf = Leaf {
                public_key: &PrivateKey::generate(KeyType::P256).unwrap().public_key(),
                common_name: "server",
                domain_components: &[],
                addresses: &addresses,
                usage: Usage::Server,
                now,
                not_after: now + DAY,
            };
            ca.sign(&leaf).unwrap()
        };
        let verifier = BySpiffeId {
            id: ID.parse().unwrap(),
            roots: Peer::named(Some(&[ca.certificate().clone()])).roots(),
            algorithms: default_provider().signature_verification_algorithms,
        };
        for (certificate, fault) in [
            (leaf(&ca, &[ID]), None),
            (leaf(&other, &[ID]), Some("is not from a CA")),
            (leaf(&ca, &[]), Some("has no SPIFFE ID")),
            (
                leaf(&ca, &["spiffe://partner.example/ns/a/sa/b"]),
                Some("has spiffe://partner.example/ns/a/sa/b, where"),
            ),
            (
                leaf(&ca, &[ID, "spiffe://partner.example/more"]),
                Some(" and "),
            ),
            (ca.certificate().clone(), Some("CA:FALSE")),
        ] {
            let (der, name) = (certificate.der().into(), "any".try_into().unwrap());
            let verdict = verifier.verify_server_cert(&der, &[], &name, &[], UnixTime::now());
            let said = verdict
                .err()
                .map(|it| unreachable(&io::Error::other(io::Error::other(it))).0);
            let fits = match (&said, fault) {
                (Some(said), Some(words)) => said.contains(words),
                (said, fault) => said.is_none() && fault.is_none(),
            };
            assert!(fits, "{said:?} for {fault:?}");
        }
    }
}
