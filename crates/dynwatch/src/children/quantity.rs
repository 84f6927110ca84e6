//! Quantities, such as `500m` or `1.5Gi`.

use serde_json::Value;

pub(super) fn are_equal_quantities(first: &Value, second: &Value) -> bool {
    nanos(first).is_some_and(|first| Some(first) == nanos(second))
}

/// `None` for anything else, and for one that is negative, finer than that or huge.
fn nanos(quantity: &Value) -> Option<u128> {
    let text = match quantity {
        Value::Number(number) => number.to_string(),
        other => other.as_str()?.to_owned(),
    };
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|at| at as u32);
    let binary = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
    let power_of_ten = match position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        Some(thousands) => 3 * thousands,
        None if binary.is_some() => 9,
        None => 9_u32.checked_add_signed(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?,
    };
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let scaled = digits
        .checked_mul(binary.map_or(1, |at| 1024_u128.pow(at + 1)))?
        .checked_mul(10_u128.checked_pow(power_of_ten)?)?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    scaled.is_multiple_of(divisor).then(|| scaled / divisor)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_quantity_equals_its_other_spellings_and_nothing_else() {
        let amounts = [
            json!([2, "2", "2000m", "2.0", "2e0", "0.002k"]),
            json!([0.25, "250m", ".25", "25e-2"]),
            json!(["1.5Gi", "1536Mi", 1_610_612_736]),
            json!(["1E", "1e18", "1000P"]),
            json!(["1G", "1E9"]),
            json!(["1Gi"]),
        ];
        let all = amounts
            .iter()
            .enumerate()
            .flat_map(|(at, spellings)| spellings.as_array().unwrap().iter().map(move |one| (at, one)));
        for (first, second) in all.clone().flat_map(|first| all.clone().map(move |second| (first, second))) {
            assert_eq!(are_equal_quantities(first.1, second.1), first.0 == second.0, "{first:?} {second:?}");
        }
        for other in
            json!(["", ".", "m", "1.2.3", "1x", "-1", "1e999", "1e-99", "0.1n", "9".repeat(50), true, null])
                .as_array()
                .unwrap()
        {
            assert_eq!(nanos(other), None, "{other}");
        }
    }
}
