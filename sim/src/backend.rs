//! The classes of the other backends, with stand-ins for what is behind them: whoever writes the
//! copied Secrets, cert-manager, and keytab-maker.

use std::{rc::Rc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use keyrail_bus::{Bus, Identity, Link};
use keyrail_kerberos::{Keytab, Password, Principal};
use keyrail_messages::keytabs::MakeKeytab;
use keyrail_pki::{Authority, KeyType, Leaf, PrivateKey, Usage};
use keyrail_runtime::{Server, clock};
use keyrail_volume::{address::Address, duration::DAY, keys};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::{task::spawn_local, time::sleep};

use crate::{
    api::{Name, Selector},
    cluster::{CLASS, Cluster, SYSTEM},
    reach::open_line,
    workload::Workload,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    AutoTls,
    CopiedCertificate,
    CopiedPassword,
    CertManager,
    Kerberos,
}

/// What a backend's volumes are made from.
pub struct Source {
    backend: Backend,
    cluster: Rc<Cluster>,
    /// Of the certificates that Keyrail does not sign.
    ca: Authority,
    lifetime: Duration,
}

impl Backend {
    pub fn class(self) -> &'static str {
        if self == Self::AutoTls {
            CLASS
        } else {
            "other"
        }
    }

    pub fn expires(self) -> bool {
        !matches!(self, Self::CopiedPassword | Self::Kerberos)
    }
}

impl Source {
    /// Creates the class, and starts what serves it.
    pub fn start(cluster: &Rc<Cluster>, backend: Backend, lifetime: Duration) -> Rc<Self> {
        let now = clock::now();
        let this = Rc::new(Self {
            backend,
            cluster: cluster.clone(),
            ca: Authority::generate("outside", KeyType::P256, now, now + DAY * 365).unwrap(),
            lifetime,
        });
        let spec = match backend {
            Backend::AutoTls => return this,
            Backend::CopiedCertificate | Backend::CopiedPassword => {
                json!({"k8sSearch": {"searchNamespace": {"pod": {}}}})
            }
            Backend::CertManager => {
                spawn_local(this.clone().serve_certificates());
                let issuer = json!({"kind": "ClusterIssuer", "name": "outside"});
                json!({"certManager": {"issuer": issuer, "keyGeneration": {"ecdsa": {"curve": "P-256"}}}})
            }
            Backend::Kerberos => this.start_realm(),
        };
        let class = json!({"spec": {"backend": spec}});
        cluster.create("secretclasses", "", backend.class(), class);
        this
    }

    /// Gives the workload its Secret, or a new one. Only a copy has one.
    pub fn supply(&self, workload: &Workload) {
        let data = match self.backend {
            Backend::CopiedCertificate => self.sign(workload.host()).0,
            Backend::CopiedPassword => json!({"password": encode(clock::now().to_string())}),
            _ => return,
        };
        let labels = json!({keys::CLASS: self.backend.class(), "secrets.stackable.tech/service": workload.name});
        let secret = json!({"metadata": {"labels": labels}, "data": data});
        self.put(
            &Name::new("secrets", workload.namespace, &workload.name),
            secret,
        );
    }

    /// Changes what is not in any workload's own Secret: a further root, or the realm's KDC.
    pub fn change_class(&self) {
        let backend = match self.backend {
            Backend::AutoTls => {
                let roots = json!({"data": {"partner.crt": self.ca.certificate().to_pem()}});
                self.cluster.create("configmaps", SYSTEM, "roots", roots);
                let root = json!({"configMap": {"namespace": SYSTEM, "name": "roots"}});
                json!({"autoTls": {"additionalTrustRoots": [root]}})
            }
            Backend::Kerberos => json!({"kerberosKeytab": {"kdc": "new.example.com"}}),
            _ => return,
        };
        let class = Name::new("secretclasses", "", self.backend.class());
        self.put(&class, json!({"spec": {"backend": backend}}));
    }

    fn put(&self, name: &Name, object: Value) {
        let store = &self.cluster.store;
        let patched = store.patch(name, object.clone());
        patched.or_else(|_| store.create(name, object)).unwrap();
    }

    /// A TLS Secret's data, and when it expires.
    fn sign(&self, host: String) -> (Value, Timestamp) {
        let (key, now) = (PrivateKey::generate(KeyType::P256).unwrap(), clock::now());
        let leaf = self.ca.sign(&Leaf {
            public_key: &key.public_key(),
            common_name: "leaf",
            domain_components: &[],
            addresses: &[Address::Dns(host)],
            usage: Usage::Both,
            now,
            not_after: now + self.lifetime,
        });
        let leaf = leaf.unwrap();
        let data = json!({
            "tls.crt": encode(leaf.to_pem()),
            "tls.key": encode(key.to_pem().expose_secret()),
            "ca.crt": encode(self.ca.certificate().to_pem()),
        });
        (data, leaf.not_after())
    }

    /// Signs each Certificate, and again when a third of its lifetime is left.
    async fn serve_certificates(self: Rc<Self>) {
        loop {
            sleep(Duration::from_millis(500)).await;
            for certificate in self
                .cluster
                .store
                .list("certificates", &Selector::parse("", "", ""))
            {
                let text = |pointer| {
                    certificate
                        .pointer(pointer)
                        .and_then(Value::as_str)
                        .unwrap_or_default()
                };
                if text("/status/renewalTime")
                    .parse()
                    .is_ok_and(|it: Timestamp| it > clock::now())
                {
                    continue;
                }
                let (namespace, name) = (text("/metadata/namespace"), text("/metadata/name"));
                let (data, expiry) = self.sign(text("/spec/dnsNames/0").to_owned());
                let mut secret =
                    json!({"metadata": certificate["spec"]["secretTemplate"], "data": data});
                secret["metadata"]["annotations"]["cert-manager.io/certificate-name"] = name.into();
                self.put(&Name::new("secrets", namespace, name), secret);
                let generation = &certificate["metadata"]["generation"];
                let ready =
                    json!({"type": "Ready", "status": "True", "observedGeneration": generation});
                let status = json!({"conditions": [ready], "notAfter": expiry, "renewalTime": expiry - self.lifetime / 3});
                self.put(
                    &Name::new("certificates", namespace, name),
                    json!({"status": status}),
                );
            }
        }
    }

    /// Returns the class's backend. Every principal has the same keys.
    fn start_realm(&self) -> Value {
        let realm = "EXAMPLE.COM".parse().unwrap();
        let admin = Principal::typed("admin", &realm).unwrap();
        let keytab = Keytab::from_password(&admin, &Password::generate().unwrap(), 1).unwrap();
        let secret = json!({"data": {"keytab": encode(keytab.to_bytes())}});
        self.cluster.create("secrets", SYSTEM, "admin", secret);
        let (process, identity) = (Server::default(), Identity::KeytabMaker);
        let (transport, link) = (self.cluster.nats.connect(open_line()), Link::new(&process));
        let bus = Bus::over(
            transport,
            link,
            identity,
            self.cluster.credentials(identity),
            &process,
        );
        let answer = move |_: MakeKeytab| std::future::ready(Ok(keytab.clone()).into());
        spawn_local(async move { bus.serve_sealed(&process.stop, answer).await.unwrap() });
        json!({"kerberosKeytab": {
            "realmName": "EXAMPLE.COM",
            "kdc": "kdc.example.com",
            "admin": {"mit": {"kadminServer": "kdc.example.com"}},
            "adminKeytabSecret": {"namespace": SYSTEM, "name": "admin"},
            "adminPrincipal": "admin",
        }})
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}
