use serde_json::{Value, json};

use super::*;

fn facts(security_context: Value, volumes: Value) -> Option<PodFacts> {
    let pod = json!({
        "metadata": {"namespace": "demo", "name": "web", "uid": "1"},
        "spec": {
            "nodeName": "node1",
            "securityContext": security_context,
            "containers": [{"name": "main", "volumeMounts": [{"name": "tls"}]}],
            "volumes": volumes,
        },
    });
    serde_json::from_value::<PodView>(pod).unwrap().facts()
}

fn claim(name: &str, storage_class: &str, annotations: Value) -> Value {
    let template = json!({"metadata": {"annotations": annotations}, "spec": {"storageClassName": storage_class}});
    json!({"name": name, "ephemeral": {"volumeClaimTemplate": template}})
}

#[test]
fn only_keyrail_volumes_are_kept() {
    let listener = claim(
        "in",
        "listeners",
        json!({"listeners.stackable.tech/listener-class": "x"}),
    );
    assert_eq!(
        facts(
            json!({}),
            json!([listener, {"name": "other", "csi": {"driver": "other"}}])
        ),
        None
    );
    let volumes = json!([
        listener,
        claim("bare", DRIVER, json!({})),
        claim("own-class", "mine", json!({"secrets.stackable.tech/class": "tls"})),
        {"name": "inline", "csi": {"driver": DRIVER}},
    ]);
    let names: Vec<_> = facts(json!({}), volumes)
        .unwrap()
        .volumes
        .iter()
        .map(|v| v.name.to_string())
        .collect();
    assert_eq!(names, ["bare", "own-class", "inline"]);
}

#[test]
fn a_listener_scope_must_name_a_claim_of_the_pod() {
    let options = json!({"secrets.stackable.tech/class": "tls", "secrets.stackable.tech/scope": "listener-volume=in"});
    for (listener, is_valid) in [
        (
            json!({"name": "in", "persistentVolumeClaim": {"claimName": "c"}}),
            true,
        ),
        (json!({"name": "in", "emptyDir": {}}), false),
        (claim("out", "listeners", json!({})), false),
    ] {
        let pod = facts(
            json!({}),
            json!([claim("tls", DRIVER, options.clone()), listener]),
        )
        .unwrap();
        assert_eq!(pod.options(&pod.volumes[0]).is_ok(), is_valid, "{listener}");
    }
}

#[test]
fn a_near_miss_of_a_safety_option_stops_only_a_first_mount() {
    let typo = "secrets.stackable.tech/provision-part";
    for (keys, is_stopped, warnings) in [
        (&[typo][..], true, 0),
        (&["provision-parts"], true, 0),
        (&[typo, keys::PARTS], false, 1),
        (&["secrets.stackable.tech/scopes"], false, 1),
        (&["backup.example/password"], false, 0),
    ] {
        let mut options = json!({keys::CLASS: "tls"});
        keys.iter().for_each(|key| options[key] = "public".into());
        let pod = facts(json!({}), json!([claim("tls", DRIVER, options)])).unwrap();
        let volume = &pod.volumes[0];
        let fault = pod.options_to_mount(volume).err();
        let names_it = fault.map(|it| it.to_string().ends_with(keys::PARTS));
        assert_eq!(names_it, is_stopped.then_some(true), "{keys:?}");
        assert_eq!(volume.misspellings().count(), warnings, "{keys:?}");
        assert!(pod.options(volume).is_ok());
    }
}

#[test]
fn a_volume_was_served_once_a_container_has_started_and_one_mounts_it() {
    let started = json!([{"name": "init", "containerID": "containerd://1"}]);
    for (status, expected) in [
        (json!({"phase": "Pending"}), [false, false]),
        // As after `activeDeadlineSeconds`.
        (json!({"phase": "Failed"}), [false, false]),
        (
            json!({"phase": "Pending", "initContainerStatuses": started}),
            [true, false],
        ),
        (json!({"phase": "Running"}), [true, false]),
    ] {
        let volumes = ["tls", "unused"].map(|name| claim(name, DRIVER, json!({})));
        let pod = json!({
            "metadata": {"namespace": "demo", "name": "web", "uid": "1"},
            "spec": {"containers": [{"volumeMounts": [{"name": "tls"}]}], "volumes": volumes},
            "status": status,
        });
        let pod = serde_json::from_value::<PodView>(pod)
            .unwrap()
            .facts()
            .unwrap();
        assert_eq!(
            Vec::from_iter(pod.volumes.iter().map(|it| it.was_served)),
            expected,
            "{status}"
        );
    }
}

#[test]
fn a_container_is_locked_out_when_it_is_not_root_and_has_no_group_that_reads() {
    for (context, is_locked_out) in [
        (json!({}), false),
        (json!({"runAsUser": 0}), false),
        (json!({"runAsUser": 1000}), true),
        (json!({"runAsNonRoot": true}), true),
        (json!({"runAsUser": 1000, "fsGroup": 1000}), false),
        (json!({"runAsUser": 1000, "runAsGroup": 0}), false),
    ] {
        let pod = facts(context.clone(), json!([claim("tls", DRIVER, json!({}))])).unwrap();
        assert_eq!(
            pod.volumes[0].locked_out_container.is_some(),
            is_locked_out,
            "{context}"
        );
    }
}

#[test]
fn a_key_is_unreadable_if_its_mode_and_owner_shut_the_containers_user_out() {
    let user = json!({"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 1000});
    for (context, mode, owner, is_readable) in [
        (&user, "0600", "0", false),
        (&user, "0640", "0", true),
        (&user, "0600", "1000", true),
        (&user, "0600", "999", false),
        (&user, "0640", "999:999", false),
        (
            &json!({"runAsNonRoot": true, "fsGroup": 1}),
            "0400",
            "0",
            false,
        ),
        (&json!({"fsGroup": 1000}), "0600", "0", true),
    ] {
        let options = json!({keys::CLASS: "tls", keys::KEY_MODE: mode, keys::KEY_OWNER: owner});
        let pod = facts(context.clone(), json!([claim("tls", DRIVER, options)])).unwrap();
        let notice = pod.volumes[0].unreadable();
        assert_eq!(notice.is_none(), is_readable, "{context} {mode} {owner}");
        assert!(
            notice.is_none_or(|it| it.message.contains("0640") && it.message.contains("key-owner"))
        );
    }
}
