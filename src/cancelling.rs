//! A drop guard, with which an async call cleans up or tells other ranks if it is cancelled between two awaits.

/// Runs a function if the future that holds it is dropped, or returns, before it is disarmed.
#[must_use = "dropping it runs the function"]
pub(crate) struct OnDrop<T, F: FnOnce(T)>(Option<(T, F)>);

impl<T, F: FnOnce(T)> OnDrop<T, F> {
    pub fn new(value: T, on_drop: F) -> Self {
        Self(Some((value, on_drop)))
    }

    pub fn value(&mut self) -> &mut T {
        &mut self.0.as_mut().expect("only disarming takes it").0
    }

    pub fn disarm(mut self) -> T {
        self.0.take().expect("only disarming takes it").0
    }
}

impl<T, F: FnOnce(T)> Drop for OnDrop<T, F> {
    fn drop(&mut self) {
        if let Some((value, on_drop)) = self.0.take() {
            on_drop(value);
        }
    }
}
