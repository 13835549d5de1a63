//! Quantities as people type them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Parses a duration such as `500ms`, `10s`, `1h 30m`, `30d` or `2 weeks`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text: &str = text.trim();
    let with_unit = || -> Option<Duration> {
        text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let seconds: Option<Duration> =
        text.parse::<f64>().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(with_unit).ok_or_else(|| "write a duration such as 30s, 5m, 24h or 30d".to_owned())
}

/// Parses a size. `5G` is 5 × 10⁹ bytes and `5Gi` or `5 GiB` is 5 × 2³⁰, as in Kubernetes. A bare number is bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let size: Option<u64> = text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    size.filter(|size| *size < u64::MAX).ok_or_else(|| "write a size such as 500M, 5G, 5Gi or 5 GiB".to_owned())
}

/// Formats `bytes` in the largest unit that divides it exactly, so that [`size`] reads the same number back.
pub fn write_size(bytes: u64) -> String {
    let decimal = ["k", "M", "G", "T"].into_iter().zip(1..).map(|(unit, power)| (unit, 1000u64.pow(power)));
    let binary = ["Ki", "Mi", "Gi", "Ti"].into_iter().zip(1..).map(|(unit, power)| (unit, 1024u64.pow(power)));
    in_largest_unit(bytes, decimal.chain(binary)).unwrap_or_else(|| bytes.to_string())
}

pub fn write_duration(duration: Duration) -> String {
    let units: [(&str, u64); 4] = [("s", 1), ("m", 60), ("h", 3600), ("d", 86400)];
    let whole: Option<String> =
        in_largest_unit(duration.as_secs(), units.into_iter()).filter(|_| duration.subsec_nanos() == 0);
    whole.unwrap_or_else(|| format!("{}s", duration.as_secs_f64()))
}

fn in_largest_unit(value: u64, units: impl Iterator<Item = (&'static str, u64)>) -> Option<String> {
    let (unit, size) =
        units.filter(|(_, size)| value > 0 && value.is_multiple_of(*size)).max_by_key(|(_, size)| *size)?;
    Some(format!("{}{unit}", value / size))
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
    fn quantities_are_written_as_they_were_typed() {
        for typed in ["0", "999", "5G", "5Gi", "1500M", "20Ki"] {
            assert_eq!(write_size(size(typed).unwrap()), typed);
        }
        for typed in ["0s", "0.5s", "90s", "90m", "12h", "30d"] {
            assert_eq!(write_duration(duration(typed).unwrap()), typed);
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
