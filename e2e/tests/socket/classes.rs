//! The SecretClass CRD: what it refuses, and what its status says.

use keyrail_e2e::{
    Sandbox,
    kinds::{CLASS, SECRET},
    kubectl,
    openssl::Ca,
    text, unique,
};
use keyrail_volume::duration;
use serde_json::{Value, json};

async fn refusal(
    sandbox: &Sandbox,
    lifetime: &str,
    retirement: &str,
    longest: &str,
) -> Option<String> {
    let (mut spec, name, classes) = (
        sandbox.auto_tls(false),
        unique("class"),
        sandbox.cluster.all(CLASS),
    );
    let auto_tls = &mut spec["backend"]["autoTls"];
    auto_tls["ca"]["caCertificateLifetime"] = lifetime.into();
    auto_tls["ca"]["caCertificateRetirementDuration"] = retirement.into();
    auto_tls["maxCertificateLifetime"] = longest.into();
    let created = classes.try_create(&name, json!({"spec": spec})).await;
    classes.delete(&name).await;
    created.err().map(|error| error.to_string())
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_api_server_accepts_exactly_the_durations_that_the_issuer_reads() {
    let sandbox = Sandbox::new().await;
    let typed = [
        "15d",
        "70m",
        "1d2h3m4s5ms",
        "1500ms",
        "1500MS",
        "24H",
        "1.5h",
        " 1d 12h\r\n",
        "\u{feff}1d",
        "1h30M",
        "007d",
        "",
        " ",
        "15",
        "d",
        "1w",
        "1y",
        "-1d",
        "1h1d",
        "1d1d",
        "3M",
        "1.d",
        ".5d",
        "1,5h",
        "1day",
    ];
    for text in typed {
        let refusal = refusal(&sandbox, "365d", "1h", text).await;
        assert_eq!(
            refusal.is_none(),
            duration::parse(text).is_ok(),
            "{text:?}: {refusal:?}"
        );
        assert!(refusal.is_none_or(
            |words| words.contains("maxCertificateLifetime") && words.contains("such as `1d`")
        ));
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn nonsense_is_refused_with_its_field_and_the_fix() {
    let sandbox = Sandbox::new().await;
    for (lifetime, retirement) in [
        ("1d", "25h"),
        ("1d", "1440m"),
        ("1m", "59s"),
        ("500ms", "0s"),
        ("1.5h", "1h30m"),
    ] {
        let words = refusal(&sandbox, lifetime, retirement, "1d").await.unwrap();
        assert!(
            words.contains("caCertificateRetirementDuration")
                && words.contains("shorter than caCertificateLifetime"),
            "{words}"
        );
    }
    for (lifetime, retirement) in [
        ("1d", "23h59m"),
        ("1m", "50000ms"),
        ("22d", "2d"),
        ("10s", "0s"),
    ] {
        assert_eq!(refusal(&sandbox, lifetime, retirement, "1d").await, None);
    }
    assert!(
        refusal(&sandbox, "1d", "1h", "999ms")
            .await
            .unwrap()
            .contains("at least 1s")
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_status_says_whether_a_class_can_serve_and_why_not() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.class(sandbox.auto_tls(false)).await;
    let until_it_says = async |status: &str, words: &str| {
        let says =
            |ready: &Value| ready["status"] == status && text(&ready["message"]).contains(words);
        sandbox
            .cluster
            .all(CLASS)
            .until(&class, words, |class| {
                says(&class["status"]["conditions"][0])
            })
            .await
    };
    until_it_says("False", "does not exist: create it").await;
    let (ca, other) = (Ca::new("ours", 365), Ca::new("other", 365));
    sandbox
        .objects(SECRET)
        .create(
            "ca",
            json!({"stringData": {"0.ca.crt": ca.certificate, "0.ca.key": other.key}}),
        )
        .await;
    until_it_says(
        "False",
        "the private key does not belong to the certificate",
    )
    .await;
    sandbox
        .objects(SECRET)
        .patch("ca", json!({"stringData": {"0.ca.key": ca.key}}))
        .await;
    let ready = until_it_says("True", "can serve").await;

    let table = kubectl(&format!("get secretclass {class}")).unwrap();
    let words: Vec<_> = table.split_whitespace().collect();
    assert_eq!(
        words[..7],
        ["NAME", "BACKEND", "READY", "REASON", "CA", "EXPIRES", "AGE"]
    );
    assert_eq!(
        words[8..12],
        [
            "autoTls",
            "True",
            "Serving",
            text(&ready["status"]["caExpiresAt"])
        ]
    );
}
