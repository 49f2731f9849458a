//! Serves each publishing class's bundle over HTTPS, with a certificate from that class. It answers
//! from memory, and needs no credentials.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use axum::{response::IntoResponse, serve::Listener};
use http::{Method, Request, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use keyrail_runtime::clock;
use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use rustls::{
    ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer,
    server::Acceptor,
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    audit::{Asker, WithoutPod},
    backend::{Material, NotServed, auto_tls::AutoTls},
    class::Class,
    context::Context,
    discovery::{NOT_READY, cached_for},
};

/// A further one ends the oldest, so that silent clients cannot shut others out.
const MOST_CONNECTIONS: usize = 512;
const TIME_FOR_EACH: Duration = Duration::from_secs(10);
/// The least that hyper takes.
const LARGEST_REQUEST: usize = 8 << 10;

struct Endpoint {
    context: Arc<Context>,
    identities: Mutex<HashMap<ObjectName, Serving>>,
}

struct Serving {
    config: Arc<ServerConfig>,
    /// The class's digest and its signer's.
    made_from: (String, String),
    renew_at: Timestamp,
}

pub async fn start(context: Arc<Context>, address: Option<SocketAddr>) -> anyhow::Result<()> {
    let Some(address) = address else {
        return Ok(());
    };
    let mut listener = keyrail_runtime::listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}: set --bundle-address"))?;
    let identities = Mutex::default();
    let endpoint = Arc::new(Endpoint {
        context,
        identities,
    });
    tokio::spawn(async move {
        let mut connections = VecDeque::<AbortOnDropHandle<()>>::new();
        loop {
            let (endpoint, (stream, peer)) =
                (endpoint.clone(), Listener::accept(&mut listener).await);
            connections.retain(|it| !it.is_finished());
            if connections.len() == MOST_CONNECTIONS {
                connections.pop_front();
            }
            connections.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
                if let Ok(Err(error)) = timeout(TIME_FOR_EACH, endpoint.serve(stream)).await {
                    tracing::debug!(%peer, %error, "a bundle was not served");
                }
            })));
        }
    });
    Ok(())
}

impl Endpoint {
    async fn serve(&self, stream: TcpStream) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        let begun = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let class = self.class_for(begun.client_hello().server_name());
        let class = class.context("no SecretClass has publishBundle")?;
        let backend = class.ca().context("it has no CA")?;
        let stream = begun.into_stream(self.config(&class, backend)?).await?;
        // An old bundle from here would take a new CA away from a client that has it.
        let is_current = self.context.classes.is_current() && !backend.is_cut_off();
        let answer = async |request: Request<_>| {
            let (path, own) = (request.uri().path(), format!("/{}/bundle", class.name));
            let is_bundle =
                ["/", "/bundle", &own].contains(&path) && request.method() == Method::GET;
            Ok::<_, Infallible>(
                match is_bundle.then(|| backend.published_bundle(clock::now())) {
                    Some(Ok((bundle, hint))) if is_current => cached_for(hint, bundle),
                    Some(_) => NOT_READY.into_response(),
                    None => (StatusCode::NOT_FOUND, "the bundle is at /\n").into_response(),
                },
            )
        };
        let mut http = http1::Builder::new();
        http.keep_alive(false).max_buf_size(LARGEST_REQUEST);
        Ok(http
            .serve_connection(TokioIo::new(stream), service_fn(answer))
            .await?)
    }

    /// The class that has this host name, or else one with none, and of several the default for sockets.
    fn class_for(&self, host: Option<&str>) -> Option<Arc<Class>> {
        let ranked = self
            .context
            .classes
            .usable()
            .into_iter()
            .filter_map(|class| {
                let names = &class.ca()?.published.as_ref()?.host_names;
                let has_host = names.iter().any(|it| Some(it.as_str()) == host);
                let rank = (
                    has_host,
                    names.is_empty(),
                    class.name == self.context.spiffe_class,
                );
                Some((rank, class))
            });
        ranked.max_by_key(|(rank, _)| *rank).map(|(_, class)| class)
    }

    fn config(&self, class: &Class, backend: &AutoTls) -> anyhow::Result<Arc<ServerConfig>> {
        let now = clock::now();
        let signer = backend.endpoint_signer(now).map_err(anyhow::Error::msg)?;
        let mut identities = self.identities.lock();
        identities.retain(|_, it| now < it.renew_at);
        let known = identities.get(&class.name);
        if let Some(known) =
            known.filter(|it| it.made_from.0 == class.digest && it.made_from.1 == signer)
        {
            return Ok(known.config.clone());
        }
        let unserved = |cause: NotServed| anyhow::Error::msg(cause.into_cause());
        let published = backend.published.as_ref().context("it publishes nothing")?;
        let identity = backend
            .endpoint_identity(published, now)
            .map_err(unserved)?;
        let asked = WithoutPod {
            class: Some(class.name.as_str()),
            backend: Some("autoTls"),
            asker: Asker::BundleEndpoint {},
        };
        let material = Material::of_chain(&identity.chain);
        self.context
            .audit
            .record(&asked, Ok(Some(&material)))
            .map_err(unserved)?;
        let chain = identity.chain.iter().map(|it| it.der().to_vec().into());
        let key = PrivatePkcs8KeyDer::from(identity.key.pkcs8().to_vec());
        let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain.collect(), key.into())?;
        let expiry = material.certificate.map_or(now, |it| it.not_after());
        let serving = Serving {
            config: Arc::new(config),
            made_from: (class.digest.clone(), identity.signer),
            renew_at: now + expiry.duration_since(now) / 2,
        };
        let config = serving.config.clone();
        identities.insert(class.name.clone(), serving);
        Ok(config)
    }
}
