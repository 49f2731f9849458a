//! The X.509 and JWT profiles of the SPIFFE Workload API.

use std::{collections::HashMap, sync::Arc};

use futures::TryStreamExt;
use jiff::Timestamp;
use keyrail_pki::Certificate;
use keyrail_spiffe::{Audiences, Bundle, jwt};
use keyrail_spiffe_grpc::{
    SECURITY_HEADER,
    workload::{self as api, spiffe_workload_api_server::SpiffeWorkloadApi},
};
use prost_types::{ListValue, Struct, value::Kind};
use secrecy::ExposeSecret;
use serde_json::{Map, Value};
use tonic::{Request, Response, Status, codegen::BoxStream};

use super::Admitted;
use crate::{identity::Identity, svid::Svid, tokens::Tokens};

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    identity: Arc<Identity>,
    tokens: Tokens,
}

impl Service {
    pub fn new(identity: Arc<Identity>) -> Self {
        Self {
            identity,
            tokens: Tokens::default(),
        }
    }

    /// The header shows that the workload meant to call, and was not tricked into passing on
    /// someone's request.
    fn admit<T>(&self, request: &Request<T>) -> Result<Admitted, Status> {
        if request
            .metadata()
            .get(SECURITY_HEADER)
            .is_some_and(|it| it == "true")
        {
            return Ok(Admitted::of(request));
        }
        let cause = format_args!(
            "the security header is missing: send the metadata `{SECURITY_HEADER}: true`"
        );
        Err(self.identity.refuse_as_invalid(cause))
    }

    /// Sends the whole state at once, and again whenever it `differs`.
    async fn stream<T: 'static>(
        &self,
        call: Admitted,
        differs: fn(&Svid, &Svid) -> bool,
        response: fn(&Svid) -> T,
    ) -> Answer<BoxStream<T>> {
        let updates = self.identity.updates(differs).await?;
        Ok(Response::new(
            call.stream(updates.map_ok(move |svid| response(&svid))),
        ))
    }
}

#[tonic::async_trait]
impl SpiffeWorkloadApi for Service {
    type FetchX509SVIDStream = BoxStream<api::X509svidResponse>;
    type FetchX509BundlesStream = BoxStream<api::X509BundlesResponse>;
    type FetchJWTBundlesStream = BoxStream<api::JwtBundlesResponse>;

    async fn fetch_x509svid(
        &self,
        request: Request<api::X509svidRequest>,
    ) -> Answer<Self::FetchX509SVIDStream> {
        self.stream(self.admit(&request)?, Svid::differs, x509_svids)
            .await
    }

    async fn fetch_x509_bundles(
        &self,
        request: Request<api::X509BundlesRequest>,
    ) -> Answer<Self::FetchX509BundlesStream> {
        let differs = |old: &Svid, new: &Svid| x509_bundles(old) != x509_bundles(new);
        let response = |svid: &Svid| api::X509BundlesResponse {
            bundles: x509_bundles(svid),
        };
        self.stream(self.admit(&request)?, differs, response).await
    }

    async fn fetch_jwt_bundles(
        &self,
        request: Request<api::JwtBundlesRequest>,
    ) -> Answer<Self::FetchJWTBundlesStream> {
        let differs = |old: &Svid, new: &Svid| jwt_bundles(old) != jwt_bundles(new);
        let response = |svid: &Svid| api::JwtBundlesResponse {
            bundles: jwt_bundles(svid),
        };
        self.stream(self.admit(&request)?, differs, response).await
    }

    async fn fetch_jwtsvid(
        &self,
        request: Request<api::JwtsvidRequest>,
    ) -> Answer<api::JwtsvidResponse> {
        let (_call, identity) = (self.admit(&request)?, &self.identity);
        let api::JwtsvidRequest {
            audience,
            spiffe_id,
        } = request.into_inner();
        let audiences =
            Audiences::try_from(audience).map_err(|fault| identity.refuse_as_invalid(fault))?;
        let subject = (!spiffe_id.is_empty())
            .then(|| spiffe_id.parse())
            .transpose();
        let subject = subject.map_err(|fix| {
            identity.refuse_as_invalid(format_args!("spiffe_id cannot be read: {fix}"))
        })?;
        let token = self.tokens.get(identity, audiences, subject).await?;
        let svid = api::Jwtsvid {
            spiffe_id: token.id.to_string(),
            svid: token.token.expose_secret().to_owned(),
        };
        Ok(Response::new(api::JwtsvidResponse { svids: vec![svid] }))
    }

    async fn validate_jwtsvid(
        &self,
        request: Request<api::ValidateJwtsvidRequest>,
    ) -> Answer<api::ValidateJwtsvidResponse> {
        let _call = self.admit(&request)?;
        let api::ValidateJwtsvidRequest {
            audience,
            svid: token,
        } = request.get_ref();
        if audience.is_empty() || token.is_empty() {
            return Err(self
                .identity
                .refuse_as_invalid("ValidateJWTSVID needs both an audience and a token"));
        }
        let own = self.identity.current().await?;
        // A peer's bad token is no fault of this Pod's, so it makes no Event.
        let (id, claims) =
            jwt::validate(token, audience, &own.bundles, Timestamp::now()).map_err(|fault| {
                Status::invalid_argument(format!("the token is not valid: {fault}"))
            })?;
        Ok(Response::new(api::ValidateJwtsvidResponse {
            spiffe_id: id.to_string(),
            claims: Some(to_struct(claims)),
        }))
    }
}

fn x509_svids(svid: &Svid) -> api::X509svidResponse {
    let mut bundles = x509_bundles(svid);
    let own = api::X509svid {
        spiffe_id: svid.id.to_string(),
        x509_svid: end_to_end(svid.chain()),
        x509_svid_key: svid.key.pkcs8().to_vec(),
        bundle: bundles.remove(&svid.id.domain().id()).unwrap_or_default(),
    };
    api::X509svidResponse {
        svids: vec![own],
        federated_bundles: bundles,
    }
}

fn x509_bundles(svid: &Svid) -> HashMap<String, Vec<u8>> {
    by_domain(svid, |bundle| {
        (!bundle.x509_authorities.is_empty()).then(|| end_to_end(&bundle.x509_authorities))
    })
}

fn jwt_bundles(svid: &Svid) -> HashMap<String, Vec<u8>> {
    by_domain(svid, |bundle| {
        (!bundle.jwt_authorities.is_empty()).then(|| bundle.to_key_set().to_string().into())
    })
}

/// A domain with nothing of the kind is left out, since some clients fail on an empty bundle.
fn by_domain(svid: &Svid, encode: fn(&Bundle) -> Option<Vec<u8>>) -> HashMap<String, Vec<u8>> {
    let bundles = svid.bundles.iter();
    bundles
        .filter_map(|(domain, bundle)| Some((domain.id(), encode(bundle)?)))
        .collect()
}

fn end_to_end<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> Vec<u8> {
    Vec::from_iter(certificates.into_iter().map(Certificate::der)).concat()
}

fn to_struct(members: Map<String, Value>) -> Struct {
    let fields = members
        .into_iter()
        .map(|(name, value)| (name, to_value(value)));
    Struct {
        fields: fields.collect(),
    }
}

/// serde_json has bounded the depth.
fn to_value(value: Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(truth) => Kind::BoolValue(truth),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text),
        Value::Array(items) => Kind::ListValue(ListValue {
            values: items.into_iter().map(to_value).collect(),
        }),
        Value::Object(members) => Kind::StructValue(to_struct(members)),
    };
    kind.into()
}
