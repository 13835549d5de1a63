//! How slow work reports on itself, without knowing how that is shown.

pub trait Progress: Sync {
    /// Starts a task of so many bytes, which ends when the result is dropped.
    fn begin(&self, label: &str, bytes: u64) -> Box<dyn Task>;

    /// The same for a download, whose size may be unknown.
    fn download(&self, label: &str, bytes: Option<u64>) -> Box<dyn Task>;
}

pub trait Task {
    fn advance(&self, bytes: u64);
}
