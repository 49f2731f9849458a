//! Where one of cert-manager's Certificates or requests stands. The issuer writes its cause on the
//! request, and cert-manager passes none of a wait on to the Certificate.

use keyrail_api::cert_manager::{Certificate, CertificateRequest};
use kube::{ResourceExt, api::ListParams};

use super::steps::Checked;
use crate::{
    cluster::Cluster,
    output::{self, Finding, State},
};

const STEP: &str = "certificate";

pub async fn step(cluster: &Cluster, certificate: &Certificate) -> Checked {
    let (status, name) = (&certificate.status, certificate.name_any());
    if let (Some(_), None) = (
        status.condition("Ready", true),
        status.any_condition("Issuing"),
    ) {
        let expiry = status
            .not_after()
            .map(|it| format!(", and expires {}", output::relative(it)));
        return Ok(Finding::new(
            STEP,
            State::Ok,
            format_args!("it is issued{}", expiry.unwrap_or_default()),
        ));
    }
    let namespace = certificate.namespace().unwrap_or_default();
    let requests = cluster
        .list(
            cluster.within::<CertificateRequest>(&namespace),
            ListParams::default(),
        )
        .await?;
    let own = requests.iter().filter(|it| it.certificate() == Some(&name));
    let newest = own
        .max_by_key(|it| it.age_order())
        .filter(|it| it.revision() > status.revision);
    let describe = format!("kubectl -n {namespace} describe certificate {name}");
    let said = status
        .any_condition("Issuing")
        .or(status.any_condition("Ready"));
    Ok(match (newest.map(request_step), said) {
        (Some(step), _) if step.state != State::Ok => step,
        (_, Some(it)) if it.status == "False" => Finding::stuck(STEP, &it.message, describe),
        (_, Some(it)) => Finding::new(
            STEP,
            State::Waiting,
            format_args!("cert-manager is issuing it: {}", it.message),
        ),
        (_, None) => Finding::new(
            STEP,
            State::Waiting,
            "cert-manager has not looked at it yet",
        ),
    })
}

pub fn request_step(request: &CertificateRequest) -> Finding {
    let (namespace, name) = (request.namespace().unwrap_or_default(), request.name_any());
    let describe = || format!("kubectl -n {namespace} describe certificaterequest {name}");
    if let Some(refusal) = request.refusal() {
        let edit = |it| {
            format!(
                "kubectl -n {namespace} edit certificate {}",
                output::quoted(it)
            )
        };
        return Finding::stuck(
            STEP,
            &refusal.message,
            request.certificate().map_or_else(describe, edit),
        );
    }
    match request.status.any_condition("Ready") {
        Some(it) if it.status == "True" => Finding::new(STEP, State::Ok, &it.message),
        Some(it) => Finding::stuck(STEP, &it.message, describe()),
        None => Finding::new(
            STEP,
            State::Waiting,
            "no issuer has answered its request yet",
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_stands_where_its_conditions_say() {
        let condition = |kind, status, reason| json!({"type": kind, "status": status, "reason": reason, "message": reason});
        let approved = condition("Approved", "True", "cert-manager.io");
        for (conditions, state, words) in [
            (json!([approved]), State::Waiting, "no issuer"),
            (
                json!([approved, condition("Ready", "True", "Issued")]),
                State::Ok,
                "Issued",
            ),
            (
                json!([approved, condition("Ready", "False", "Pending")]),
                State::Stuck,
                "Pending",
            ),
            (
                json!([
                    condition("Ready", "False", "Pending"),
                    condition("Denied", "True", "No")
                ]),
                State::Stuck,
                "No",
            ),
        ] {
            let request = json!({"metadata": {}, "status": {"conditions": conditions}});
            let step = request_step(&serde_json::from_value(request).unwrap());
            assert!(
                step.state == state && step.detail.contains(words),
                "{step:?}"
            );
        }
    }
}
