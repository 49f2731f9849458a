//! A policy as it is written in a SecretClass. The doc comments here are the CRD's descriptions.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::selector::Selector;

/// Who may use a SecretClass, and for which names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    /// The namespaces that may use the class. `*` in a name stands for any text. With neither this
    /// nor `namespaceSelector`, all may, except that a k8sSearch class with `searchNamespace.name`
    /// serves only that namespace. Those that are listed by name may share Kerberos principals.
    #[schemars(default, schema_with = "namespaces")]
    pub namespaces: Option<Vec<String>>,
    /// Namespaces with these labels may use the class, beside those in `namespaces`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<Selector>,
    /// The CIDR ranges that IP addresses in a certificate must be in. If unset, any is allowed.
    /// A listener may add a loopback address, or another namespace's Service's, only if that very
    /// address is an item.
    #[schemars(default, schema_with = "ranges")]
    pub ip_ranges: Option<Vec<String>>,
    /// The names that volumes may ask for with `keyrail.dev/dns-names`, and CertificateRequests beside
    /// those of their own Services. `*` stands for any text within one label, and `{namespace}` for
    /// the namespace that asks. If unset, none is allowed.
    #[schemars(default, schema_with = "host_names")]
    pub dns_names: Option<Vec<String>>,
    /// The SPIFFE trust domain. Setting it lets volumes ask, with `keyrail.dev/spiffe`, for
    /// `spiffe://<domain>/ns/<namespace>/sa/<ServiceAccount>`.
    #[schemars(default, schema_with = "trust_domain")]
    pub spiffe_trust_domain: Option<String>,
    /// The host names that a listener may add, written as in `dnsNames`. If unset, any is allowed
    /// but wildcards, `localhost` and short names of Services, which need an item here or in
    /// `dnsNames`. A name under `<another namespace>.svc` is never allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, schema_with = "host_names")]
    pub listener_names: Option<Vec<String>>,
    /// The kinds of scope that volumes may list. If unset, all are allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<ScopeKind>>,
    /// Whether short names include `<service>.<namespace>`, `<service>`, `localhost` and the loopback
    /// addresses. Every namespace that may use the class can then have the same ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unqualified_names: Option<bool>,
}

fn namespaces(_: &mut SchemaGenerator) -> Schema {
    list_of(
        r"self.matches(r'^\s*[A-Za-z0-9*-]+\.?\s*$')",
        "write one namespace in each item, with `*` for any text",
    )
}

fn ranges(_: &mut SchemaGenerator) -> Schema {
    list_of(
        "isCIDR(self.trim()) || isIP(self.trim())",
        "write one range in each item, such as `10.0.0.0/8`",
    )
}

fn host_names(_: &mut SchemaGenerator) -> Schema {
    list_of(
        r"self.matches(r'^\s*(([\w*-]|\{namespace\})+\.?)+\s*$')",
        "write one host name in each item. Its only placeholders are `*` and `{namespace}`",
    )
}

fn trust_domain(_: &mut SchemaGenerator) -> Schema {
    let mut schema = text(
        r"self.matches(r'(?i)^\s*[a-z0-9]([a-z0-9.-]*[a-z0-9])?\s*$')",
        "write only the domain, such as `example.com`, with no `spiffe://`",
    );
    schema.insert("nullable".to_owned(), true.into());
    schema
}

/// The API server accepts a CEL rule only on text and lists of a bounded size.
fn list_of(rule: &str, message: &str) -> Schema {
    json_schema!({"type": "array", "nullable": true, "maxItems": 4096, "items": text(rule, message)})
}

fn text(rule: &str, message: &str) -> Schema {
    let rules = [json_schema!({"rule": rule, "message": message})];
    json_schema!({"type": "string", "maxLength": 256, "x-kubernetes-validations": rules})
}

/// A kind of entry in the volume option `secrets.stackable.tech/scope`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ScopeKind {
    /// The names of the Pod's node.
    Node,
    /// The Pod's own names.
    Pod,
    /// The name of a Service in the Pod's namespace.
    Service,
    /// The addresses of one of the Pod's listener volumes.
    ListenerVolume,
}
