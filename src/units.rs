//! Quantities as people type them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// `30`, `500ms`, `10s`, `1h 30m`, `30d`, `2 weeks`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text: &str = text.trim();
    let with_unit = || -> Option<Duration> {
        text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let seconds: Option<Duration> =
        text.parse::<f64>().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(with_unit).ok_or_else(|| "write a duration such as 30s, 5m, 24h or 30d".to_owned())
}

/// `5G` is 5 × 10⁹ bytes and `5Gi` or `5 GiB` is 5 × 2³⁰, as in Kubernetes. A bare number is bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let size: Option<u64> = text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    size.filter(|size| *size < u64::MAX).ok_or_else(|| "write a size such as 500M, 5G, 5Gi or 5 GiB".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (typed, bytes) in
            [("0", 0), ("5G", 5_000_000_000), ("5gi", 5 << 30), (" 5 GiB ", 5 << 30), ("1.5MB", 1_500_000)]
        {
            assert_eq!(size(typed), Ok(bytes), "{typed}");
        }
        for typed in ["", "-1", "G", "5 apples", "1,5G", "50%", "99999999999999 PiB"] {
            assert!(size(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn durations() {
        for (typed, seconds) in [
            ("0", 0.0),
            ("1.5", 1.5),
            ("500ms", 0.5),
            (" 10 s", 10.0),
            ("1h30m", 5400.0),
            ("30d", 2_592_000.0),
            ("2 weeks", 1_209_600.0),
        ] {
            assert_eq!(duration(typed), Ok(Duration::from_secs_f64(seconds)), "{typed}");
        }
        for typed in ["", "-1", "-1s", "soon", "inf", "1 month"] {
            assert!(duration(typed).is_err(), "{typed}");
        }
    }
}
