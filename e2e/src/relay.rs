use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

/// A way to a server through loopback, which a test can cut. While it is cut, bytes get no answer
/// and no error.
pub struct Relay {
    pub address: String,
    is_cut: watch::Sender<bool>,
    mutings: watch::Sender<()>,
    count: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(server: String) -> Self {
        Self::on("127.0.0.1", server).await
    }

    /// On another address of this machine, such as one that Pods reach.
    pub async fn on(ip: &str, server: String) -> Self {
        let listener = TcpListener::bind((ip, 0)).await.unwrap();
        let (address, (is_cut, state)) = (
            listener.local_addr().unwrap().to_string(),
            watch::channel(false),
        );
        let mutings = watch::Sender::new(());
        let count = Arc::<AtomicUsize>::default();
        let (for_task, counter) = (mutings.clone(), count.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                counter.fetch_add(1, Ordering::Relaxed);
                connections.spawn(carry(
                    client,
                    server.clone(),
                    state.clone(),
                    for_task.subscribe(),
                ));
            }
        });
        Self {
            address,
            is_cut,
            mutings,
            count,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// How many have been made so far.
    pub fn connections(&self) -> usize {
        self.count.load(Ordering::Relaxed)
    }

    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    /// Those stay open and carry nothing more, as behind a NAT that has forgotten them. New ones
    /// work.
    pub fn mute_open_connections(&self) {
        self.mutings.send_replace(());
    }

    /// New connections work again, and those that were cut are closed.
    pub fn mend(&self) {
        self.is_cut.send_replace(false);
    }
}

async fn carry(
    mut client: TcpStream,
    server: String,
    mut is_cut: watch::Receiver<bool>,
    mut mutings: watch::Receiver<()>,
) {
    let Ok(mut server) = TcpStream::connect(server).await else {
        return;
    };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let is_muted = tokio::select! {
        biased;
        _ = is_cut.wait_for(|is_cut| *is_cut) => false,
        _ = mutings.changed() => true,
        _ = copy_bidirectional(&mut client, &mut server) => return,
    };
    if is_muted {
        std::future::pending::<()>().await;
    }
    let _ = is_cut.wait_for(|is_cut| !is_cut).await;
}
