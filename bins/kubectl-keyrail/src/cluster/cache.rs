//! Answers that many Pods' checks share, so that each is asked for once.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use tokio::sync::OnceCell;

#[derive(Default)]
pub struct Cache(Mutex<HashMap<(TypeId, String), Arc<dyn Any + Send + Sync>>>);

impl Cache {
    /// The answer under `key`. Only the first caller's `read` runs, and the others wait for it.
    pub async fn get_or_read<T>(&self, key: String, read: impl Future<Output = T>) -> T
    where
        T: Clone + Send + Sync + 'static,
    {
        let cell = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry((TypeId::of::<T>(), key))
            .or_insert_with(|| Arc::new(OnceCell::<T>::new()))
            .clone();
        match cell.downcast::<OnceCell<T>>() {
            Ok(cell) => cell.get_or_init(|| read).await.clone(),
            Err(_) => read.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_is_read_once_for_each_type() {
        let cache = Cache::default();
        assert_eq!(cache.get_or_read("a".into(), async { 1 }).await, 1);
        assert_eq!(cache.get_or_read("a".into(), async { 2 }).await, 1);
        assert_eq!(cache.get_or_read("b".into(), async { 3 }).await, 3);
        assert_eq!(cache.get_or_read("a".into(), async { "x" }).await, "x");
    }
}
