//! The tokens that a SecretSync logs in with. RBAC says in which namespaces store-sync gets any, and
//! an admission policy for how long and for which audiences.

use futures::future::try_join_all;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use keyrail_api::secrets_store::Class;
use keyrail_kube::{CallError, call};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, Client, api::PostParams};
use serde_json::{Value, json};

/// The least that Kubernetes gives.
const SECONDS: i64 = 600;

/// In the form in which a kubelet passes them. `system` is Keyrail's namespace.
pub async fn request(
    client: &Client,
    system: &str,
    namespace: &str,
    account: &ObjectName,
    class: &Class,
) -> Result<String, Notice> {
    let refused = |cause| Notice::new(Reason::TokenRefused, cause);
    if [system, "kube-system"].contains(&namespace) {
        return Err(refused(format!(
            "no SecretSync is served in {namespace}, whose ServiceAccounts run the cluster: use a volume's secretObjects"
        )));
    }
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let one = async |audience: &str| {
        let request = TokenRequest {
            spec: TokenRequestSpec {
                audiences: vec![audience.to_owned()],
                expiration_seconds: Some(SECONDS),
                bound_object_ref: None,
            },
            ..TokenRequest::default()
        };
        let answer =
            call(accounts.create_token_request(account.as_str(), &PostParams::default(), &request))
                .await;
        let status = answer
            .map_err(|error| refused(explain(&error, system, namespace, account)))?
            .status;
        let entry = status
            .map(|it| json!({"token": it.token, "expirationTimestamp": it.expiration_timestamp}));
        Ok::<_, Notice>((audience.to_owned(), entry))
    };
    let tokens = try_join_all(audiences(class)?.into_iter().map(one)).await?;
    Ok(Value::from_iter(tokens).to_string())
}

/// Never none, since a provider that gets no token may mint its own.
fn audiences(class: &Class) -> Result<Vec<&str>, Notice> {
    let parameter = |name: &str| {
        class
            .parameters
            .get(name)
            .map(String::as_str)
            .filter(|it| !it.is_empty())
    };
    let is_set = |name| {
        parameter(name).is_some_and(|it| ["true", "t", "1"].contains(&&*it.to_ascii_lowercase()))
    };
    Ok(match class.provider.as_str() {
        _ if !class.audiences.is_empty() => class.audiences.iter().map(String::as_str).collect(),
        provider @ ("vault" | "openbao") => vec![parameter("audience").unwrap_or(provider)],
        "aws" if is_set("usePodIdentity") => vec!["pods.eks.amazonaws.com"],
        "aws" => vec!["sts.amazonaws.com"],
        "azure" => vec!["api://AzureADTokenExchange"],
        provider => {
            let name = &class.name;
            let cause = format_args!(
                "set tokenAudiences in SecretProviderClass {name} to the audience that provider {provider} logs in with"
            );
            return Err(Notice::new(Reason::InvalidClass, cause));
        }
    })
}

fn explain(error: &CallError, system: &str, namespace: &str, account: &ObjectName) -> String {
    match error {
        CallError::Status { code: 403, .. } => format!(
            "store-sync may not request tokens in namespace {namespace}. To allow it, an administrator can run: \
             kubectl -n {namespace} create rolebinding keyrail-secret-sync --clusterrole=keyrail-secret-sync-tokens \
             --serviceaccount={system}:store-sync"
        ),
        _ if error.is_not_found() => format!(
            "there is no ServiceAccount {account}: create it, or correct serviceAccountName"
        ),
        _ => format!("there is no token of ServiceAccount {account}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_provider_gets_only_the_audience_that_it_reads() {
        for (provider, parameters, listed, wanted) in [
            ("vault", json!({"a": "b"}), json!(null), Some(vec!["vault"])),
            (
                "vault",
                json!({"audience": "corp"}),
                json!([]),
                Some(vec!["corp"]),
            ),
            (
                "aws",
                json!({"usePodIdentity": "false"}),
                json!(null),
                Some(vec!["sts.amazonaws.com"]),
            ),
            (
                "aws",
                json!({"usePodIdentity": "True"}),
                json!(null),
                Some(vec!["pods.eks.amazonaws.com"]),
            ),
            (
                "gcp",
                json!({"a": "b"}),
                json!([" p.svc.id.goog"]),
                Some(vec!["p.svc.id.goog"]),
            ),
            ("gcp", json!({"a": "b"}), json!(null), None),
        ] {
            let spec =
                json!({"provider": provider, "parameters": parameters, "tokenAudiences": listed});
            let class =
                serde_json::from_value(json!({"metadata": {"name": "db"}, "spec": spec})).unwrap();
            assert_eq!(audiences(&Class::parse(&class).unwrap()).ok(), wanted);
        }
    }
}
