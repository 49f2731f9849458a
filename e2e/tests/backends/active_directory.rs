//! kerberosKeytab, against a Samba domain controller. It takes seconds to set up and has fixed
//! ports, so one serves all.

use std::collections::BTreeSet;

use keyrail_e2e::{
    NODE1_IP, Sandbox,
    kinds::SECRET,
    openssl,
    realm::{Servers, assert_works, entries, free_port},
};
use serde_json::{Value, json};

use crate::{Scene, realm};

/// The cluster's DNS resolves `<address>.<namespace>.pod.cluster.local`, which gives the controller
/// its full name.
const REALM: &str = "DEFAULT.POD.CLUSTER.LOCAL";
const HOST: &str = "10-200-0-11";
const DOMAIN: &str = "DC=default,DC=pod,DC=cluster,DC=local";
const CONFIG: &str = "--configfile=etc/smb.conf";

fn full_name() -> String {
    format!("{HOST}.{}", REALM.to_lowercase())
}

async fn start_controller() -> Servers {
    let mut servers = Servers::default();
    let (path, name) = (|name| servers.path(name).display().to_string(), full_name());
    let request = "req -x509 -config /dev/null -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=dc";
    openssl::run(
        &servers.path(""),
        &format!("{request} -keyout key -out ca.crt -addext subjectAltName=DNS:{name}"),
    )
    .unwrap();
    let options = [
        "server services=ldap kdc".to_owned(),
        format!("interfaces={NODE1_IP}"),
        "bind interfaces only=yes".to_owned(),
        format!("tls keyfile={}", path("key")),
        format!("tls certfile={}", path("ca.crt")),
        format!("tls cafile={}", path("ca.crt")),
        // Samba 4.17 has no channel binding, and so by default no Kerberos over TLS.
        "ldap server require strong auth=allow_sasl_over_tls".to_owned(),
        "vfs objects=dfs_samba4 acl_xattr xattr_tdb".to_owned(),
        format!("pid directory={}", path("")),
        format!("ncalrpc dir={}", path("rpc")),
    ];
    let provision = format!(
        "samba-tool domain provision --server-role=dc --dns-backend=NONE --domain=TEST \
         --realm={REALM} --host-name={HOST} --host-ip={NODE1_IP} --targetdir={}",
        path("")
    );
    let options = options.map(|option| format!("--option={option}"));
    servers
        .run(&Vec::from_iter(
            provision
                .split_whitespace()
                .chain(options.iter().map(String::as_str)),
        ))
        .await;
    servers
        .run(&[
            "samba-tool",
            "domain",
            "exportkeytab",
            "keytab",
            "--principal=Administrator",
            CONFIG,
        ])
        .await;
    // A service that is switched off here would otherwise add this.
    servers
        .run(&[
            "samba-tool",
            "spn",
            "add",
            &format!("ldap/{name}"),
            &format!("{HOST}$"),
            CONFIG,
        ])
        .await;
    servers
        .start(
            &["samba", "--interactive", "--model=single", CONFIG],
            &[88, 636],
        )
        .await;
    servers
}

fn directory(changes: Value) -> Value {
    json!({"kerberosKeytab": {"admin": {"activeDirectory": changes}}})
}

fn cache_key(principal: &str) -> String {
    format!("{}__{REALM}", principal.replace('/', "__"))
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn keytabs_from_a_samba_domain_pass_kinit() {
    let (sandbox, controller) = (Sandbox::new().await, start_controller().await);
    sandbox.objects(SECRET).create("passwords", json!({})).await;
    let settings = json!({
        "realmName": REALM,
        "kdc": full_name(),
        "adminKeytabSecret": controller.share(&sandbox, "admin", "keytab").await,
        "adminPrincipal": "Administrator",
        "admin": {"activeDirectory": {
            "ldapServer": full_name(),
            "ldapTlsCaSecret": controller.share(&sandbox, "trust", "ca.crt").await,
            "passwordCacheSecret": {"namespace": sandbox.namespace, "name": "passwords"},
            "userDistinguishedName": format!("CN=Users,{DOMAIN}"),
            "schemaDistinguishedName": format!("CN=Schema,CN=Configuration,{DOMAIN}"),
        }},
    });
    let scene = Scene::new(sandbox, json!({"kerberosKeytab": settings})).await;
    realm::a_nodes_principal_is_one_namespaces_until_the_class_names_both(&scene).await;
    realm::every_scope_works_on_a_dual_stack_node(&scene).await;
    realm::twenty_pods_share_a_new_principal(&scene).await;
    principals_that_share_64_bytes_get_two_accounts(&scene, &controller).await;
    a_password_is_saved_before_its_user_is_created(&scene).await;
    a_user_with_a_lost_password_is_reset_only_on_request(&scene).await;
    a_password_that_another_tool_saved_is_used_with_the_directorys_key_version(&scene, &controller)
        .await;
    a_controller_that_the_ca_does_not_verify_is_not_used(&scene).await;
}

async fn principals_that_share_64_bytes_get_two_accounts(scene: &Scene, controller: &Servers) {
    scene
        .change_class(directory(
            json!({"generateSamAccountName": {"prefix": "long-", "totalLength": 12}}),
        ))
        .await;
    let [one, other] = ["1", "2"].map(|end| "a".repeat(62) + end);
    let (_, mount) = scene
        .inline(
            "long",
            &[("scope", &format!("service={one},service={other}"))],
        )
        .await;
    let principals = [one, other].map(|name| format!("HTTP/{}", scene.service(&name)));
    assert_works(&mount.publish().await, &principals);
    // Other users may be made meanwhile: earlier volumes follow their node's new address.
    let mut accounts = BTreeSet::new();
    for principal in principals {
        let filter = format!("--filter=userPrincipalName={principal}@{REALM}");
        let wanted = "--attributes=sAMAccountName";
        let show = ["samba-tool", "user", "getpassword", &filter, wanted, CONFIG];
        let user = controller.run(&show).await;
        let mut lines = user.lines();
        let name = lines.find_map(|it| it.strip_prefix("sAMAccountName: "));
        let name = name.filter(|it| it.starts_with("long-") && it.len() == 12);
        accounts.insert(name.unwrap_or_else(|| panic!("{user}")).to_owned());
    }
    assert_eq!(accounts.len(), 2, "{accounts:?}");
}

async fn a_password_is_saved_before_its_user_is_created(scene: &Scene) {
    scene
        .change_class(directory(
            json!({"ldapServer": format!("{}:{}", full_name(), free_port())}),
        ))
        .await;
    let (principal, secrets) = (
        format!("HTTP/{}", scene.service("early")),
        scene.sandbox.objects(SECRET),
    );
    let saved = async || secrets.get("passwords").await["data"][cache_key(&principal)].take();
    let (pod, mount) = scene.inline("early", &[("scope", "service=early")]).await;
    let call = mount.begin();
    scene
        .sandbox
        .event(
            &pod,
            "KerberosFailed",
            &["Can't contact LDAP server", "ldapServer"],
        )
        .await;
    let before = saved().await;
    scene
        .change_class(directory(json!({"ldapServer": full_name()})))
        .await;
    call.await.unwrap().unwrap();
    assert!(before.is_string() && before == saved().await);
    assert_works(&mount.volume, &[principal]);
}

/// This is also the state that secret-operator leaves when it crashes between the two steps.
async fn a_user_with_a_lost_password_is_reset_only_on_request(scene: &Scene) {
    let principals = [format!("HTTP/{}", scene.service("lost"))];
    let (_, first) = scene
        .inline(
            "lost-1",
            &[
                ("scope", "service=lost"),
                ("keyrail.dev/renewal", "restart"),
            ],
        )
        .await;
    first.publish().await;
    change_password(scene, &principals[0], None).await;

    let (pod, second) = scene.inline("lost-2", &[("scope", "service=lost")]).await;
    let call = second.begin();
    scene
        .sandbox
        .event(
            &pod,
            "KerberosFailed",
            &["another password", "resetUnknownPasswords"],
        )
        .await;
    assert_works(&first.volume, &principals);
    scene
        .change_class(directory(json!({"resetUnknownPasswords": true})))
        .await;
    call.await.unwrap().unwrap();
    assert_works(&second.volume, &principals);
    assert!(entries(&second.volume)[0].1 > entries(&first.volume)[0].1);
}

async fn a_password_that_another_tool_saved_is_used_with_the_directorys_key_version(
    scene: &Scene,
    dc: &Servers,
) {
    let (principal, password) = (
        format!("HTTP/{}", scene.service("web")),
        r"0ld Pa$$word\'(*)",
    );
    let (user, new) = (
        format!("--filter=userPrincipalName={principal}@{REALM}"),
        format!("--newpassword={password}"),
    );
    dc.run(&["samba-tool", "user", "setpassword", &user, &new, CONFIG])
        .await;
    change_password(scene, &principal, Some(password)).await;
    let volume = scene
        .inline("inherited", &[("scope", "service=web")])
        .await
        .1
        .publish()
        .await;
    assert_eq!(entries(&volume), [(principal.clone(), 2)]);
    assert_works(&volume, &[principal]);
}

async fn a_controller_that_the_ca_does_not_verify_is_not_used(scene: &Scene) {
    let other = json!({"stringData": {"ca.crt": openssl::Ca::new("other", 1).certificate}});
    scene.sandbox.objects(SECRET).create("other", other).await;
    scene
        .change_class(directory(json!({"ldapTlsCaSecret": {"name": "other"}})))
        .await;
    let (pod, mount) = scene.inline("wary", &[("scope", "service=wary")]).await;
    let call = mount.begin();
    scene
        .sandbox
        .event(&pod, "KerberosFailed", &["ldapTlsCaSecret"])
        .await;
    assert!(!call.is_finished());
}

async fn change_password(scene: &Scene, principal: &str, password: Option<&str>) {
    let key = cache_key(principal);
    let patch = password.map_or(
        json!({"data": {&key: null}}),
        |password| json!({"stringData": {&key: password}}),
    );
    scene
        .sandbox
        .objects(SECRET)
        .patch("passwords", patch)
        .await;
}
