use keyrail_runtime::CancellationToken;
use parking_lot::Mutex;

/// What the calls for one target share.
#[derive(Default)]
pub struct VolumeLock {
    /// Held for each step that reads or changes the volume.
    pub working: Mutex<()>,
    /// Held while a provider is asked, since it may write into the volume.
    pub fetching: tokio::sync::Mutex<()>,
    /// Replaced by each unpublish, which ends the calls that came before it.
    pub unpublished: Mutex<CancellationToken>,
}
