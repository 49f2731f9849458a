//! Whether the classes allow what is in use, and no more than they should.

use std::collections::BTreeSet;

use keyrail_api::secret_class::{Backend, SecretClass, Vault};
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams};

use crate::{
    cluster::Cluster,
    output::{Finding, State, quoted},
    policy::gaps::{Gap, Gaps, ServedBy, Survey},
};

pub async fn check(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let classes = cluster.list(cluster.all(), ListParams::default()).await?;
    let gaps = Gaps::find(
        &Survey::take(cluster, &classes).await?,
        ServedBy::AnyRelease,
    );
    let mut findings: Vec<_> = gaps.of_classes().map(Gap::finding).collect();
    findings.extend(gaps.of_volumes);
    findings.extend(classes.iter().filter_map(shared_names));
    findings.extend(audiences(&classes));
    if findings.is_empty() {
        findings.push(Finding::new(
            "policies",
            State::Ok,
            "the classes allow all that is in use",
        ));
    }
    Ok(findings)
}

fn warning(class: &SecretClass, detail: &str, fix: String) -> Finding {
    let finding = Finding::stuck(
        format_args!("secretclass/{}", class.name_any()),
        detail,
        fix,
    );
    Finding {
        state: State::Warning,
        ..finding
    }
}

fn shared_names(class: &SecretClass) -> Option<Finding> {
    let is_open = class.spec.effective_policy().ok()?.namespaces.admits_all();
    (is_open && class.spec.policy.as_ref()?.unqualified_names?).then(|| {
        let detail = "with unqualifiedNames, every namespace can have any Service's bare name: set policy.namespaces";
        warning(class, detail, format!("kubectl edit secretclass {}", class.name_any()))
    })
}

/// That of its spec, and those that it is moving away from.
fn vaults(class: &SecretClass) -> impl Iterator<Item = &Vault> {
    let current = match &class.spec.backend {
        Backend::AutoTls(it) => it.ca.vault.as_deref(),
        _ => None,
    };
    let former = class
        .status
        .iter()
        .flat_map(|it| it.vaults.iter().flatten());
    current
        .into_iter()
        .chain(former.filter(move |it| Some(*it) != current))
}

/// With several servers, each role needs its server's audience. An issuer that writes `status.cas`
/// says so itself, if a role lacks it.
fn audiences(classes: &[SecretClass]) -> Vec<Finding> {
    let servers = BTreeSet::from_iter(classes.iter().flat_map(vaults).map(Vault::audience));
    let is_untried = |class: &&SecretClass| {
        let status = class.status.as_ref();
        servers.len() > 1 && status.is_some_and(|it| it.ca_secret.is_some() && it.cas.is_none())
    };
    let advice = |class, vault: &Vault| {
        let mount = vault
            .auth_mount
            .trim()
            .trim_matches('/')
            .trim_start_matches("auth/");
        let words = [
            format!("-address={}", vault.address.trim()),
            format!("auth/{mount}/role/{}", vault.role.trim()),
            format!("audience={}", vault.audience()),
        ];
        let detail = "the classes name several Vaults: as you upgrade the issuer, give this role an audience of its own. \
                      Under the JWT auth method, the parameter is bound_audiences";
        warning(
            class,
            detail,
            format!("vault write {}", words.map(|it| quoted(&it)).join(" ")),
        )
    };
    let untried = classes.iter().filter(is_untried);
    untried
        .flat_map(|class| vaults(class).map(move |vault| advice(class, vault)))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::object;

    fn class(address: &str, policy: Value, cas: Value) -> SecretClass {
        let secret = json!({"namespace": "pki", "name": "ca"});
        let vault = json!({"address": address, "role": "keyrail", "serverCa": {"secret": secret}});
        object(json!({
            "metadata": {"name": "c"},
            "spec": {"backend": {"autoTls": {"ca": {"secret": secret, "vault": vault}}}, "policy": policy},
            "status": {"caSecret": "pki/ca", "cas": cas},
        }))
    }

    #[test]
    fn bare_names_are_a_warning_only_in_a_class_that_is_open_to_all() {
        for (policy, warns) in [
            (json!({"unqualifiedNames": true}), true),
            (
                json!({"unqualifiedNames": true, "namespaces": ["shop"]}),
                false,
            ),
            (json!({}), false),
        ] {
            assert_eq!(
                shared_names(&class("", policy, Value::Null)).is_some(),
                warns
            );
        }
    }

    #[test]
    fn roles_need_audiences_of_their_own_only_with_several_vaults() {
        let fixes = |addresses: [&str; 2], cas: Value| {
            let classes = addresses.map(|it| class(it, Value::Null, cas.clone()));
            Vec::from_iter(audiences(&classes).into_iter().filter_map(|it| it.fix))
        };
        assert_eq!(fixes(["https://a", "https://A/"], Value::Null), [""; 0]);
        assert_eq!(fixes(["https://a", "https://b"], json!({})), [""; 0]);
        assert_eq!(
            shlex::split(&fixes(["https://a", "https://b:8200"], Value::Null)[1])
                .unwrap()
                .join(" "),
            "vault write -address=https://b:8200 auth/kubernetes/role/keyrail audience=vault.keyrail.dev/b:8200"
        );
    }
}
