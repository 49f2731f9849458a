//! Answers a ConversionReview.

use axum::{Json, Router, http::StatusCode, routing::post};
use keyrail_api::secret_class::Version;
use keyrail_runtime::Metrics;
use kube::core::{
    Status,
    conversion::{ConversionRequest, ConversionResponse, ConversionReview},
};
use prometheus_client::metrics::counter::Counter;

pub fn routes(metrics: &Metrics) -> Router {
    let reviews: Counter = metrics.add(
        "conversion_reviews",
        "Calls from the API server",
        Counter::default(),
    );
    let convert = async move |Json(review): Json<ConversionReview>| {
        reviews.inc();
        match ConversionRequest::from_review(review) {
            Ok(request) => Ok(Json(convert_all(request).into_review())),
            Err(error) => Err((StatusCode::UNPROCESSABLE_ENTITY, error.to_string())),
        }
    };
    Router::new().route("/convert", post(convert))
}

/// The objects stay untyped, so that one malformed object cannot fail a whole list.
fn convert_all(mut request: ConversionRequest) -> ConversionResponse {
    let desired = &request.desired_api_version;
    let Some(version) = Version::of(desired) else {
        let message = format!(
            "this release does not know {desired}: upgrade conversion-webhook to match the CRD"
        );
        return ConversionResponse::for_request(request).failure(Status::failure(&message, ""));
    };
    let converted = request
        .objects
        .drain(..)
        .map(|object| version.convert(object))
        .collect();
    ConversionResponse::for_request(request).success(converted)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn response(desired: &str, objects: Vec<Value>) -> Value {
        json!(convert_all(ConversionRequest {
            types: None,
            uid: "u".into(),
            desired_api_version: desired.into(),
            objects
        }))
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
