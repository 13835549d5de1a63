//! Traits through which slow work reports its progress, without knowing how that is shown.

pub trait Progress: Sync {
    /// Starts a task of so many bytes, which ends when the result is dropped.
    fn begin(&self, label: &str, bytes: u64) -> Box<dyn Task>;

    /// Like [`Self::begin`], but for a download, whose size may be unknown.
    fn download(&self, label: &str, bytes: Option<u64>) -> Box<dyn Task>;
}

pub trait Task {
    fn advance(&self, bytes: u64);
}

/// Discards all progress reports.
pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: u64) -> Box<dyn Task> {
        Box::new(Self)
    }

    fn download(&self, _: &str, _: Option<u64>) -> Box<dyn Task> {
        Box::new(Self)
    }
}

impl Task for Silent {
    fn advance(&self, _: u64) {}
}
