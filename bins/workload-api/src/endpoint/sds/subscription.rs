//! When an SDS stream is answered: xDS's rules for "state of the world", without I/O.

use std::{collections::BTreeSet, sync::Arc};

use keyrail_spiffe_grpc::sds::{DiscoveryRequest, DiscoveryResponse};

use super::resources::{self, BadRequest, SECRET_TYPE};
use crate::svid::Svid;

type Answer = Result<Option<DiscoveryResponse>, BadRequest>;

pub struct Subscription {
    svid: Arc<Svid>,
    /// `None` before the first request.
    names: Option<BTreeSet<String>>,
    /// The count of responses, which is also the nonce of the last.
    sent: u64,
}

impl Subscription {
    pub fn new(svid: Arc<Svid>) -> Self {
        Self {
            svid,
            names: None,
            sent: 0,
        }
    }

    /// The first request is answered, and so is a change of names. An acknowledgement is not, nor
    /// is a rejection: the same secrets would only be rejected again.
    pub fn on_request(&mut self, request: DiscoveryRequest) -> Answer {
        if !["", SECRET_TYPE].contains(&request.type_url.as_str()) {
            return Err(BadRequest::Type);
        }
        // Envoy repeats its names when it has seen our last response.
        let nonce = &request.response_nonce;
        let is_stale = self.sent > 0 && !nonce.is_empty() && *nonce != self.sent.to_string();
        let names = Some(BTreeSet::from_iter(request.resource_names));
        if is_stale || names == self.names {
            return Ok(None);
        }
        self.names = names;
        self.respond(None)
    }

    /// A new SVID is sent if it changes any of the secrets that were asked for.
    pub fn on_update(&mut self, svid: Arc<Svid>) -> Answer {
        let old = std::mem::replace(&mut self.svid, svid);
        self.respond(Some(&old))
    }

    fn respond(&mut self, unless_as_from: Option<&Svid>) -> Answer {
        let Some(names) = &self.names else {
            return Ok(None);
        };
        let resources = resources::named(names, &self.svid)?;
        if unless_as_from
            .is_some_and(|old| resources::named(names, old).is_ok_and(|it| it == resources))
        {
            return Ok(None);
        }
        self.sent += 1;
        Ok(Some(DiscoveryResponse {
            // Unlike a count, this means the same after a restart, and `whois` knows it.
            version_info: self.svid.leaf.serial(),
            resources,
            type_url: SECRET_TYPE.to_owned(),
            nonce: self.sent.to_string(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::svid::tests::{renewed, svid};

    enum Step {
        /// With these names and this nonce.
        Request(&'static [&'static str], &'static str),
        Renewal,
        NewTrust,
    }

    #[test]
    fn only_news_is_sent() {
        use Step::{NewTrust, Renewal, Request};
        let mut subscription = Subscription::new(svid());
        let steps = [
            (Renewal, None),
            // The nonce is of a stream before a restart.
            (Request(&["ROOTCA"], "7"), Some("1")),
            (Request(&["ROOTCA"], "1"), None),
            (Renewal, None),
            (NewTrust, Some("2")),
            (Request(&["ROOTCA", "default"], "1"), None),
            (Request(&["ROOTCA", "default"], "2"), Some("3")),
            (Request(&["default", "ROOTCA", "default"], "3"), None),
            (Renewal, Some("4")),
        ];
        for (number, (step, nonce)) in steps.into_iter().enumerate() {
            let answer = match step {
                Renewal => subscription.on_update(renewed(&subscription.svid)),
                NewTrust => subscription.on_update(svid()),
                Request(names, nonce) => subscription.on_request(DiscoveryRequest {
                    resource_names: names.iter().map(ToString::to_string).collect(),
                    response_nonce: nonce.to_owned(),
                    ..DiscoveryRequest::default()
                }),
            };
            assert_eq!(
                answer.unwrap().map(|it| it.nonce).as_deref(),
                nonce,
                "step {number}"
            );
        }
    }

    #[test]
    fn another_type_is_refused() {
        let request = DiscoveryRequest {
            type_url: "type.googleapis.com/envoy.api.v2.auth.Secret".to_owned(),
            ..DiscoveryRequest::default()
        };
        assert_eq!(
            Subscription::new(svid()).on_request(request).err(),
            Some(BadRequest::Type)
        );
    }
}
