//! Compares today's output with the samples in tests/released.

use std::collections::BTreeSet;

use serde_json::Value;

/// The paths at which `now` lacks a value of `sample`, or has another. It may have more fields.
pub fn lost_values(sample: &Value, now: &Value) -> Vec<String> {
    let below = |step: String, old, new: Option<&Value>| match new {
        Some(new) => {
            Vec::from_iter(lost_values(old, new).iter().map(|rest| format!("/{step}{rest}")))
        }
        None => vec![format!("/{step}")],
    };
    match (sample, now) {
        (Value::Object(old), Value::Object(new)) => {
            old.iter().flat_map(|(key, old)| below(key.clone(), old, new.get(key))).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            let pairs = old.iter().zip(new).enumerate();
            pairs.flat_map(|(index, (old, new))| below(index.to_string(), old, Some(new))).collect()
        }
        _ if sample == now => Vec::new(),
        // Reading a fraction can change its last digit.
        (Value::Number(old), Value::Number(new))
            if old.is_f64()
                && old
                    .as_f64()
                    .zip(new.as_f64())
                    .is_some_and(|(a, b)| (a / b - 1.0).abs() < 1e-14) =>
        {
            Vec::new()
        }
        _ => vec![format!(": {sample} is now {now}")],
    }
}

/// The fields of `sample` that `now` lacks, whatever their values and their places in lists.
pub fn lost_fields(sample: &Value, now: &Value) -> Vec<String> {
    Vec::from_iter(&fields(sample) - &fields(now))
}

fn fields(value: &Value) -> BTreeSet<String> {
    let of_field = |(key, value): (&String, &Value)| {
        let below = fields(value).into_iter().chain([String::new()]);
        Vec::from_iter(below.map(|rest| format!("/{key}{rest}")))
    };
    match value {
        Value::Object(object) => object.iter().flat_map(of_field).collect(),
        Value::Array(items) => items.iter().flat_map(fields).collect(),
        _ => BTreeSet::new(),
    }
}

/// Lines of JSON, as one list.
pub fn lines(text: &str) -> serde_json::Result<Value> {
    text.lines().map(serde_json::from_str::<Value>).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_renamed_field_is_lost_and_a_new_one_is_not() {
        let sample = json!({ "jobs": [{ "id": 1, "work": 2 }] });
        let now = json!({ "jobs": [{ "id": 3, "work_ms": 2 }], "new": 0 });
        assert_eq!(lost_values(&sample, &now), ["/jobs/0/id: 1 is now 3", "/jobs/0/work"]);
        assert_eq!(lost_fields(&sample, &now), ["/jobs/work"]);
    }
}
