//! Answers a ConversionReview.

use axum::{Json, Router, routing::post};
use keyrail_api::secret_class::Version;
use keyrail_runtime::Metrics;
use prometheus_client::metrics::counter::Counter;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired: String,
    /// Untyped, so that no object's content can fail the list that it is in.
    objects: Option<Vec<Value>>,
}

pub fn routes(metrics: &Metrics) -> Router {
    let reviews: Counter = metrics.add(
        "conversion_reviews",
        "Calls from the API server",
        Counter::default(),
    );
    let convert = async move |Json(review): Json<Review>| {
        reviews.inc();
        Json(answer(review.request))
    };
    Router::new().route("/convert", post(convert))
}

fn answer(
    Request {
        uid,
        desired,
        objects,
    }: Request,
) -> Value {
    let response = match Version::of(&desired) {
        Some(version) => {
            let converted: Vec<_> = objects
                .into_iter()
                .flatten()
                .map(|object| version.convert(object))
                .collect();
            json!({"uid": uid, "result": {"status": "Success"}, "convertedObjects": converted})
        }
        None => {
            let message = format!(
                "this release does not know {desired}: upgrade conversion-webhook to match the CRD"
            );
            json!({"uid": uid, "result": {"status": "Failure", "message": message}})
        }
    };
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response(desired: &str, objects: Vec<Value>) -> Value {
        answer(Request {
            uid: "u".into(),
            desired: desired.into(),
            objects: Some(objects),
        })["response"]
            .take()
    }

    #[test]
    fn odd_objects_do_not_fail_their_list() {
        let (old, new) = (
            "secrets.stackable.tech/v1alpha1",
            "secrets.stackable.tech/v1alpha2",
        );
        let list = |version: &str, backend: &str| {
            let specs = [
                json!(null),
                json!({"backend": 7}),
                json!({"backend": {backend: {"lifetime": "soon"}}}),
            ];
            Vec::from(specs.map(|spec| json!({"apiVersion": version, "spec": spec})))
        };
        let expected = json!({"uid": "u", "result": {"status": "Success"}, "convertedObjects": list(new, "certManager")});
        assert_eq!(
            response(new, list(old, "experimentalCertManager")),
            expected
        );
    }

    #[test]
    fn an_unknown_version_is_named() {
        assert!(
            response("secrets.stackable.tech/v9", Vec::new())["result"]["message"]
                .to_string()
                .contains("/v9")
        );
    }
}
