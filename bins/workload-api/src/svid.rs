//! An X.509-SVID with its key, and the bundles that came with it. None of it leaves memory.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use jiff::Timestamp;
use keyrail_messages::{
    follow::{Anchors, Trust},
    svids::{SvidRevision, X509Svid},
};
use keyrail_pki::{Certificate, PrivateKey};
use keyrail_spiffe::{Bundles, SpiffeId, TrustDomain};
use keyrail_volume::{Notice, ObjectName, Reason, address::Address};
use parking_lot::Mutex;

#[derive(Clone)]
pub struct Svid {
    pub id: SpiffeId,
    pub class: ObjectName,
    pub leaf: Certificate,
    intermediates: Vec<Certificate>,
    pub key: Arc<PrivateKey>,
    pub bundles: Arc<Bundles>,
    pub revision: SvidRevision,
    pub renew_at: Timestamp,
}

impl Svid {
    /// Checks the issuer's answer before any workload gets it.
    pub fn new(issued: X509Svid, key: PrivateKey, shared: &SharedBundles) -> Result<Self, Notice> {
        let unusable = |cause: &str| {
            Notice::new(
                Reason::BadAnswer,
                format_args!("the issuer's answer is unusable: {cause}"),
            )
        };
        let mut chain = issued.chain.into_iter();
        let leaf = chain
            .next()
            .ok_or_else(|| unusable("it has no certificate"))?;
        if *leaf.public_key() != key.public_key() {
            return Err(unusable("its certificate is for another key"));
        }
        let names = leaf.names().into_iter();
        let not_dns = names.filter(|it| !matches!(it, Address::Dns(_)));
        if !not_dns.eq([Address::Uri(issued.id.to_string())]) {
            return Err(unusable(
                "its certificate has other names than its SPIFFE ID and DNS names",
            ));
        }
        if !has_own_cas(&issued.bundles, &issued.id) {
            return Err(unusable("it trusts no CA"));
        }
        Ok(Self {
            bundles: shared.share(&issued.class, &issued.bundles),
            id: issued.id,
            class: issued.class,
            leaf,
            intermediates: chain.collect(),
            key: Arc::new(key),
            revision: issued.revision,
            renew_at: issued.renew_at,
        })
    }

    /// The same certificate and key, with other bundles. `None` if its trust domain has changed.
    pub fn with_trust(&self, trust: &Trust, shared: &SharedBundles) -> Option<Self> {
        let Anchors::Spiffe(bundles) = &trust.anchors else {
            return None;
        };
        let mut svid = self.clone();
        svid.bundles =
            has_own_cas(bundles, &self.id).then(|| shared.share(&self.class, bundles))?;
        svid.revision.certificate.set_trust(trust);
        Some(svid)
    }

    /// Whether a workload needs `new` for TLS: it has another certificate, or other CAs.
    pub fn differs(&self, new: &Self) -> bool {
        fn cas(svid: &Svid) -> impl Iterator<Item = (&TrustDomain, &Vec<Certificate>)> {
            let bundles = svid.bundles.iter();
            bundles.map(|(domain, bundle)| (domain, &bundle.x509_authorities))
        }
        self.leaf != new.leaf || !cas(self).eq(cas(new))
    }

    /// The leaf first.
    pub fn chain(&self) -> impl Iterator<Item = &Certificate> {
        [&self.leaf].into_iter().chain(&self.intermediates)
    }

    pub fn expires_at(&self) -> Timestamp {
        self.leaf.not_after()
    }
}

fn has_own_cas(bundles: &Bundles, id: &SpiffeId) -> bool {
    let own = bundles.get(id.domain());
    own.is_some_and(|bundle| !bundle.x509_authorities.is_empty())
}

/// The newest bundles of each class, so that a node's Pods share one copy.
#[derive(Default)]
pub struct SharedBundles(Mutex<HashMap<ObjectName, Weak<Bundles>>>);

impl SharedBundles {
    fn share(&self, class: &ObjectName, bundles: &Bundles) -> Arc<Bundles> {
        let mut known = self.0.lock();
        let same = known
            .get(class)
            .and_then(Weak::upgrade)
            .filter(|it| **it == *bundles);
        same.unwrap_or_else(|| {
            let bundles = Arc::new(bundles.clone());
            known.retain(|_, bundles| bundles.strong_count() > 0);
            known.insert(class.clone(), Arc::downgrade(&bundles));
            bundles
        })
    }
}

#[cfg(test)]
pub mod tests {
    use keyrail_pki::{Authority, KeyType, Leaf, Usage};
    use keyrail_spiffe::Bundle;

    use super::*;

    pub const ID: &str = "spiffe://ours.example/ns/shop/sa/web";

    pub fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// It is due at 50 s and expires at 100 s, and trusts `ours.example` and `theirs.example`.
    fn issued() -> (X509Svid, PrivateKey) {
        let ca = || Authority::generate("ca", KeyType::P256, at(0), at(1000)).unwrap();
        let (ours, key) = (ca(), PrivateKey::generate(KeyType::P256).unwrap());
        let leaf = ours.sign(&Leaf {
            public_key: &key.public_key(),
            common_name: "web",
            domain_components: &[],
            addresses: &[Address::Uri(ID.to_owned())],
            usage: Usage::Both,
            now: at(0),
            not_after: at(100),
        });
        let bundle = |(domain, ca): (&str, Authority)| {
            let x509_authorities = vec![ca.certificate().clone()];
            (
                domain.parse().unwrap(),
                Bundle {
                    x509_authorities,
                    ..Bundle::default()
                },
            )
        };
        let svid = X509Svid {
            id: ID.parse().unwrap(),
            class: "spiffe".parse().unwrap(),
            chain: vec![leaf.unwrap()],
            bundles: [("ours.example", ours), ("theirs.example", ca())]
                .map(bundle)
                .into(),
            revision: SvidRevision {
                certificate: Default::default(),
                bundles: String::new(),
                is_root_ca_all: None,
            },
            renew_at: at(50),
            warnings: Vec::new(),
        };
        (svid, key)
    }

    pub fn svid() -> Arc<Svid> {
        let (issued, key) = issued();
        Arc::new(Svid::new(issued, key, &SharedBundles::default()).unwrap())
    }

    /// The next SVID, with the same bundles.
    pub fn renewed(old: &Svid) -> Arc<Svid> {
        let mut new = Arc::into_inner(svid()).unwrap();
        new.bundles = old.bundles.clone();
        Arc::new(new)
    }

    #[test]
    fn an_answer_that_would_not_work_is_not_served() {
        type Damage = fn(&mut X509Svid);
        let cases: [(Damage, _); 4] = [
            (|it| it.chain.clear(), "no certificate"),
            (|it| it.chain = issued().0.chain, "another key"),
            (
                |it| it.id = "spiffe://ours.example/other".parse().unwrap(),
                "other names",
            ),
            (|it| it.bundles.clear(), "no CA"),
        ];
        for (damage, cause) in cases {
            let (mut issued, key) = issued();
            damage(&mut issued);
            let fault = Svid::new(issued, key, &SharedBundles::default())
                .err()
                .unwrap();
            assert!(fault.message.contains(cause), "{fault}");
        }
    }

    #[test]
    fn equal_bundles_are_held_once() {
        let (shared, (issued, _)) = (SharedBundles::default(), issued());
        let first = shared.share(&issued.class, &issued.bundles);
        assert!(Arc::ptr_eq(
            &first,
            &shared.share(&issued.class, &issued.bundles)
        ));
        assert!(shared.share(&issued.class, &Bundles::new()).is_empty());
    }
}
