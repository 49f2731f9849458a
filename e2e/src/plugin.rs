//! `kubectl keyrail`, run as people run it.

use anyhow::ensure;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{Sandbox, eventually, kinds::ROLE_BINDING, kubectl, text};

/// Its exit status and its output, for `arguments` split at spaces.
pub async fn run(arguments: &str) -> (i32, String) {
    let (status, answer, warnings) = run_apart(arguments).await;
    (status, answer + &warnings)
}

/// Warnings are left out. They may be about the objects of another test.
pub async fn json(arguments: &str) -> (i32, Value) {
    let (status, answer, warnings) = run_apart(&format!("{arguments} -o json")).await;
    let parsed = serde_json::from_str(&answer);
    (
        status,
        parsed.unwrap_or_else(|_| panic!("this is no JSON: {answer}{warnings}")),
    )
}

/// Its exit status, its standard output and its standard error.
async fn run_apart(arguments: &str) -> (i32, String, String) {
    let mut command = Command::new("kubectl");
    command.arg("keyrail").args(arguments.split_whitespace());
    let output = command.output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

/// Gives a new user one of Kubernetes' own roles in the sandbox's namespace, and nothing else.
/// Returns the flags that run a command there as that user.
pub async fn as_user_with(sandbox: &Sandbox, role: &str) -> String {
    let (namespace, group) = (&sandbox.namespace, "rbac.authorization.k8s.io");
    let user = format!("{role}-of-{namespace}");
    let binding = json!({
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
    });
    sandbox.objects(ROLE_BINDING).create(role, binding).await;
    let flags = format!("-n {namespace} --as {user}");
    eventually("the role to apply", async || {
        kubectl(&format!("auth can-i list pods {flags}"))
    })
    .await;
    flags
}

/// Waits until the first line of `explain ARGUMENTS` has `cause`, with the exit status 1. Returns
/// the output.
pub async fn until_first_line_has(arguments: &str, cause: &str) -> String {
    eventually(
        &format!("explain {arguments} to begin with {cause:?}"),
        async || {
            let (status, output) = run(&format!("explain {arguments}")).await;
            let first = output.lines().next().unwrap_or_default();
            ensure!(status == 1 && first.contains(cause), "it says {output}");
            Ok(output)
        },
    )
    .await
}

/// Waits until `explain` says that the subject stands at `step`, with a cause that has `cause` and
/// a command that has `fix`.
pub async fn until_it_explains(namespace: &str, subject: &str, step: &str, cause: &str, fix: &str) {
    eventually(
        &format!("explain {subject} to name {cause:?}"),
        async || {
            let (status, explanation) = json(&format!("explain {subject} -n {namespace}")).await;
            let path = &explanation["paths"][0];
            let stuck: Vec<_> = path["steps"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|step| step["state"] == "stuck")
                .collect();
            let is_named = stuck.first().is_some_and(|it| {
                text(&it["detail"]).contains(cause) && text(&it["fix"]).contains(fix)
            });
            ensure!(
                status == 1 && path["standsAt"] == step && path["since"].is_string() && is_named,
                "it says {explanation:#}"
            );
            Ok(())
        },
    )
    .await;
}

/// Waits until `doctor` fails, with a check of `subject` that has `words`.
pub async fn until_doctor_finds(subject: &str, words: &str) {
    until_doctor_says("stuck", subject, words).await;
}

pub async fn until_doctor_says(state: &str, subject: &str, words: &str) {
    eventually(&format!("doctor to find {words:?}"), async || {
        let (status, diagnosis) = json("doctor").await;
        let fits = |it: &Value| {
            it["state"] == state
                && text(&it["subject"]).starts_with(subject)
                && text(&it["detail"]).contains(words)
        };
        ensure!(
            (status == 1 || state != "stuck")
                && diagnosis["checks"].as_array().unwrap().iter().any(fits),
            "it says {diagnosis:#}"
        );
        Ok(())
    })
    .await;
}
