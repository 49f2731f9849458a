use keyrail_e2e::endurance::Peers;

/// The test `rollout` has the same Pods talk while Keyrail itself is replaced.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_connection_fails_through_three_ca_rotations() {
    let peers = Peers::start().await;
    let rotations = async {
        for _ in 0..3 {
            peers.until_a_new_ca_serves().await;
        }
    };
    peers.talk_through(rotations).await;
}
