//! A `bundleEndpoint`, parsed.

use std::{collections::HashSet, fmt};

use keyrail_api::secret_class::{self as api, AdditionalRoots, BundleEndpoint};
use keyrail_kube::Key;
use keyrail_spiffe::{SpiffeId, TrustDomain};
use keyrail_volume::ObjectName;
use rustls::pki_types::ServerName;
use url::Url;

use crate::{
    backend::fields::{self, BadClass},
    digest::digest,
    watches::ObjectRef,
};

#[derive(Debug)]
pub struct Endpoint {
    pub url: Url,
    pub spiffe_id: Option<SpiffeId>,
    pub server_ca: Option<ObjectRef>,
    pub server_name: Option<ServerName<'static>>,
    /// The federated domain that it is for. `None` if it is for further roots.
    pub domain: Option<TrustDomain>,
    /// The Secret with its last good bundle.
    pub secret: Key,
}

impl Endpoint {
    /// All that a class names. `namespace` is Keyrail's own.
    pub fn all_of(
        class: &ObjectName,
        spec: &api::AutoTls,
        namespace: &str,
    ) -> Result<Vec<Self>, BadClass> {
        let of_roots = spec
            .additional_trust_roots
            .iter()
            .filter_map(|it| match it {
                AdditionalRoots::BundleEndpoint(endpoint) => Some((None, &**endpoint)),
                _ => None,
            });
        let domains = spec.spiffe.iter().flat_map(|it| &it.federated_domains);
        let of_domains = domains.map(|it| (Some(it.trust_domain.as_str()), &it.bundle_endpoint));
        let (mut all, mut seen) = (Vec::new(), HashSet::new());
        for (domain, written) in of_roots.chain(of_domains) {
            let endpoint = Self::parse(class, domain, written, namespace)?;
            let refusal =
                |fix: String| Err(BadClass::field("bundleEndpoint.url", &endpoint.url, fix));
            if !seen.insert(
                endpoint
                    .domain
                    .as_ref()
                    .map_or(endpoint.secret.to_string(), TrustDomain::id),
            ) {
                return refusal("an earlier one is for the same bundle: remove one".to_owned());
            }
            if all.len() == BundleEndpoint::MOST {
                return refusal(format!(
                    "name at most {} in one class",
                    BundleEndpoint::MOST
                ));
            }
            all.push(endpoint);
        }
        Ok(all)
    }

    fn parse(
        class: &ObjectName,
        domain: Option<&str>,
        spec: &BundleEndpoint,
        namespace: &str,
    ) -> Result<Self, BadClass> {
        let (url, domain) = (url(&spec.url)?, domain.map(trust_domain).transpose()?);
        let id = |text: &str| {
            text.trim()
                .parse()
                .map_err(|fix| BadClass::field("bundleEndpoint.spiffeId", text, fix))
        };
        let spiffe_id: Option<SpiffeId> = spec.spiffe_id.as_deref().map(id).transpose()?;
        let server_ca = spec
            .server_ca
            .as_ref()
            .map(|it| fields::trust_root("bundleEndpoint.serverCa", it));
        if let (Some(id), None) = (&spiffe_id, &server_ca) {
            let fix = "add serverCa, with that domain's present CAs, for the first fetch";
            return Err(BadClass::field("bundleEndpoint.spiffeId", id, fix));
        }
        let name = |text: &str| {
            let name = ServerName::try_from(text.trim().to_owned());
            name.map_err(|_| {
                BadClass::field("bundleEndpoint.serverName", text, "write a host name")
            })
        };
        // An endpoint with a SPIFFE ID may move, and must keep the bundle that proves that ID.
        let identity = spiffe_id
            .as_ref()
            .map_or(url.to_string(), SpiffeId::to_string);
        let purpose = domain.as_ref().map(TrustDomain::id).unwrap_or_default();
        let secret = format!(
            "fetched-bundle-{}",
            digest([class.as_str(), &purpose, &identity])
        );
        Ok(Self {
            url,
            spiffe_id,
            server_ca: server_ca.transpose()?,
            server_name: spec.server_name.as_deref().map(name).transpose()?,
            domain,
            secret: Key::new(namespace, secret),
        })
    }

    pub fn store(&self) -> ObjectRef {
        ObjectRef::Secret(self.secret.clone())
    }

    /// Whether the bundle that it serves also vouches for the server itself.
    pub fn is_self_serving(&self) -> bool {
        let id = self.spiffe_id.as_ref();
        id.is_some_and(|id| self.domain.as_ref().is_none_or(|it| it == id.domain()))
    }
}

/// Without its query, which may hold a token.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url[..url::Position::AfterPath])
    }
}

fn url(text: &str) -> Result<Url, BadClass> {
    let refusal = |shown: &str, fix| BadClass::field("bundleEndpoint.url", shown, fix);
    match Url::parse(text) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => Err(refusal(
            &url[url::Position::BeforeHost..url::Position::AfterPath],
            "remove the user and password from it",
        )),
        Ok(url) if url.scheme() == "https" => Ok(url),
        _ => Err(refusal(text, "write a URL that begins with https://")),
    }
}

/// SPIRE's commands print it as an ID.
fn trust_domain(text: &str) -> Result<TrustDomain, BadClass> {
    let tidy = text.trim().to_ascii_lowercase();
    let name = tidy.trim_start_matches("spiffe://").trim_end_matches('/');
    name.parse()
        .map_err(|fix| BadClass::field("federatedDomains.trustDomain", text, fix))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(domains: &[(&str, Value)]) -> Result<Vec<Endpoint>, BadClass> {
        let domains = Vec::from_iter(
            domains
                .iter()
                .map(|(name, it)| json!({"trustDomain": name, "bundleEndpoint": it})),
        );
        let spec = json!({"ca": {"secret": {"name": "a", "namespace": "b"}}, "spiffe": {"federatedDomains": domains}});
        Endpoint::all_of(
            &"tls".parse().unwrap(),
            &serde_json::from_value(spec).unwrap(),
            "system",
        )
    }

    fn spiffe(url: &str, id: &str) -> Value {
        json!({"url": url, "spiffeId": id, "serverCa": {"configMap": {"name": "a", "namespace": "b"}}})
    }

    #[test]
    fn a_mistake_names_its_field_and_no_password() {
        let good = || ("b.example", json!({"url": "https://b.example"}));
        for (domains, words) in [
            (
                vec![("b.example", json!({"url": "http://b.example"}))],
                "begins with https://",
            ),
            (
                vec![("b.example", json!({"url": "b.example:8443"}))],
                "begins with https://",
            ),
            (
                vec![("b.example", json!({"url": "https://me:hunter2@b.example"}))],
                "remove the user",
            ),
            (
                vec![(
                    "b.example",
                    json!({"url": "https://b", "spiffeId": "spiffe://b/c"}),
                )],
                "add serverCa",
            ),
            (
                vec![("b.example", spiffe("https://b", "spiffe://b.example"))],
                "spiffeId is",
            ),
            (vec![("b example", good().1)], "trustDomain is"),
            (
                vec![good(), ("b.example", json!({"url": "https://c.example"}))],
                "the same bundle",
            ),
        ] {
            let said = parse(&domains).unwrap_err().to_string();
            assert!(said.contains(words) && !said.contains("hunter2"), "{said}");
        }
    }

    #[test]
    fn an_endpoint_that_moves_or_is_typed_differently_keeps_its_bundle() {
        let one = |domain, endpoint| parse(&[(domain, endpoint)]).unwrap().remove(0);
        let first = one(
            "b.example",
            spiffe(
                "https://b.example/?token=1",
                "spiffe://b.example/spire/server",
            ),
        );
        let moved = one(
            " spiffe://B.example/",
            spiffe(
                " HTTPS://10.0.0.1:8443\n",
                " spiffe://b.example/spire/server",
            ),
        );
        assert_eq!(first.secret, moved.secret);
        assert_eq!(first.to_string(), "https://b.example/");
        let proxied = one(
            "c.example",
            spiffe("https://b.example", "spiffe://b.example/spire/server"),
        );
        assert_ne!(first.secret, proxied.secret);
        assert!(first.is_self_serving() && !proxied.is_self_serving());
    }
}
