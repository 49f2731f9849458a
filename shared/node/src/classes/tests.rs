use tokio::time::timeout;

use super::*;
use crate::fixtures::{signed, trust, volume};

fn answer(sources: &[Option<&str>], trust: Option<Trust>) -> Option<Followed> {
    let class = "tls".parse().unwrap();
    Some(Followed {
        sources: sources.iter().map(|it| it.map(str::to_owned)).collect(),
        trust: trust.map(|it| (class, Some(it))).into_iter().collect(),
        is_cut_off: false,
    })
}

/// The next question's namespaces, and the whole seconds until it is due, rounded up.
async fn next(classes: &Classes) -> Option<(Due, String, u64)> {
    let start = Instant::now();
    let due = timeout(RETRY.longest * 2, classes.next_due()).await.ok()?;
    let namespaces = due.uses.iter().map(|it| it.pod.namespace.as_str());
    let namespaces = namespaces.collect();
    Some((due, namespaces, start.elapsed().as_secs_f64().ceil() as u64))
}

#[tokio::test(start_paused = true)]
async fn a_node_asks_once_for_each_class_and_namespace_and_again_only_for_what_is_open() {
    let classes = Classes::default();
    let mut volumes = [("a", "1"), ("a", "2"), ("b", "1"), ("c", "1")]
        .map(|(namespace, name)| classes.subscribe(volume("tls", namespace, name)));
    for (asked, after, sources) in [
        ("abc", 0, &[][..]),
        // The answer is cut short, and `b` cannot be served.
        ("abc", 1, &[Some("1"), None]),
        ("c", 0, &[Some("3")]),
    ] {
        let (due, namespaces, seconds) = next(&classes).await.unwrap();
        assert_eq!((namespaces.as_str(), seconds), (asked, after));
        classes.note(&due.uses, answer(sources, None));
    }
    let known = |digest: &str| Sources::Known(digest.to_owned());
    assert_eq!(
        volumes.each_mut().map(|it| it.state().sources),
        [known("1"), known("1"), Sources::Faulty, known("3")]
    );
    let (due, namespaces, _) = next(&classes).await.unwrap();
    assert_eq!((namespaces.as_str(), due.unanswered), ("b", 0));
    classes.note(&due.uses, answer(&[Some("2")], None));
    assert!(next(&classes).await.is_none());

    classes.mark(|_, namespace| namespace.as_str() == "c");
    assert_eq!(next(&classes).await.unwrap().1, "c");
    drop(volumes);
    assert!(classes.all.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn more_uses_than_fit_a_question_all_get_their_turn() {
    let classes = Classes::default();
    let subscribe = |number| classes.subscribe(volume("tls", &format!("n{number}"), "tls"));
    let _volumes = Vec::from_iter((0..MOST_USES + 2).map(subscribe));
    for count in [MOST_USES, 2] {
        assert_eq!(classes.next_due().await.uses.len(), count);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_lags_brings_no_withdrawn_trust_back() {
    let (old, new) = (
        trust(1, &[("stolen", 0, 9), ("b", 0, 9)]),
        trust(2, &[("b", 0, 9)]),
    );
    let (classes, class) = (Classes::default(), "tls".parse().unwrap());
    let mut subscription = classes.subscribe(volume("tls", "a", "tls"));
    for given in [&old, &new, &old] {
        classes.note(&[], answer(&[], Some(given.clone())));
    }
    assert_eq!(subscription.state().trust.unwrap().tag, new.tag);
    assert_eq!(classes.next_due().await.held[&class], new.tag);

    let mut content = signed("b", &old);
    assert!(classes.newer_trust(&class, &mut content).unwrap().is_some());
    assert_eq!(content, signed("b", &new));
    assert!(classes.newer_trust(&class, &mut content).unwrap().is_none());
    let refusal = classes.newer_trust(&class, &mut signed("stolen", &old));
    assert!(refusal.unwrap_err().is_transient());
}
