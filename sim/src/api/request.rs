//! What an HTTP request asks of the API.

use std::{collections::HashMap, time::Duration};

use http::{Method, header::CONTENT_TYPE, request::Parts};
use serde_json::Value;

use super::{Name, Selector};

pub struct Request {
    pub method: Method,
    /// Its last part is empty for a request to a collection.
    pub name: Name,
    pub subresource: String,
    pub selector: Selector,
    /// For a watch: after which version, and for how long.
    pub watch: Option<(u64, Duration)>,
    pub is_apply: bool,
    pub body: Value,
}

impl Request {
    /// `None` for a path that names no resource, as in discovery.
    pub fn parse(head: &Parts, body: &[u8]) -> Option<Self> {
        let parts: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let (["api", _, rest @ ..] | ["apis", _, _, rest @ ..]) = parts.as_slice() else {
            return None;
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default();
        let query = head.uri.query().unwrap_or_default();
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
        let text = |key: &str| query.get(key).map_or("", |value| value.as_ref());
        let number = |key| text(key).parse().unwrap_or_default();
        let content = head.headers.get(CONTENT_TYPE);
        Some(Self {
            method: head.method.clone(),
            name: Name::new(rest.first()?, namespace, part(1)),
            subresource: part(2).to_owned(),
            selector: Selector::parse(namespace, text("fieldSelector"), text("labelSelector")),
            watch: (text("watch") == "true").then(|| {
                let time = Duration::from_secs(number("timeoutSeconds"));
                (number("resourceVersion"), time)
            }),
            is_apply: content.is_some_and(|it| it == "application/apply-patch+yaml"),
            body: serde_json::from_slice(body).unwrap_or_default(),
        })
    }
}
