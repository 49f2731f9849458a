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
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (is_cut, state)) = (
            listener.local_addr().unwrap().to_string(),
            watch::channel(false),
        );
        let mutings = watch::Sender::new(());
        let for_task = mutings.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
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
            _task: AbortOnDropHandle::new(task),
        }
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
