//! Says that something has changed, and not what.

use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Signal(watch::Sender<()>);

/// Subscribe before reading what the signal is about, so that no change is missed.
pub struct Listener(watch::Receiver<()>);

impl Signal {
    pub fn raise(&self) {
        self.0.send_replace(());
    }

    pub fn subscribe(&self) -> Listener {
        Listener(self.0.subscribe())
    }
}

impl Listener {
    /// Returns once the signal has been raised, however often, since the last call.
    pub async fn any(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}
