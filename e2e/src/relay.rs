use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

/// A way to a server through loopback, which a test can cut. While it is cut, bytes get no answer and no error.
pub struct Relay {
    pub address: String,
    is_cut: watch::Sender<bool>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (is_cut, state)) = (
            listener.local_addr().unwrap().to_string(),
            watch::channel(false),
        );
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(carry(client, server.clone(), state.clone()));
            }
        });
        Self {
            address,
            is_cut,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    /// New connections work again, and those that were cut are closed.
    pub fn mend(&self) {
        self.is_cut.send_replace(false);
    }
}

async fn carry(mut client: TcpStream, server: String, mut is_cut: watch::Receiver<bool>) {
    let Ok(mut server) = TcpStream::connect(server).await else {
        return;
    };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    tokio::select! {
        biased;
        _ = is_cut.wait_for(|is_cut| *is_cut) => {}
        _ = copy_bidirectional(&mut client, &mut server) => return,
    }
    let _ = is_cut.wait_for(|is_cut| !is_cut).await;
}
