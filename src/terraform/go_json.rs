//! JSON as Go reads it into a struct: a field's name matches in any case, `null` counts as absent, and text after the
//! first value is ignored. A stricter reader could miss a hash that the clients check.

use serde::de::{Deserialize, DeserializeOwned, Error};
use serde_json::{Map, Value};

/// The fields of `T` must have lowercase names.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    let text = String::from_utf8_lossy(bytes);
    serde_json::from_value(fold_case(Value::deserialize(&mut serde_json::Deserializer::from_str(&text))?)?)
}

/// Lowercases field names as Go folds them. Keys with digits or dots, such as versions, are data and stay unchanged.
fn fold_case(value: Value) -> serde_json::Result<Value> {
    let members: Map<String, Value> = match value {
        Value::Object(members) => members,
        Value::Array(items) => return items.into_iter().map(fold_case).collect(),
        other => return Ok(other),
    };
    let mut folded: Map<String, Value> = Map::new();
    for (key, value) in members {
        let is_field: bool = key.chars().all(|character| character.is_alphabetic() || character == '_');
        let key: String = if is_field { key.to_uppercase().to_lowercase() } else { key };
        if !(is_field && value.is_null()) && folded.insert(key.clone(), fold_case(value)?).is_some() {
            return Err(Error::custom(format!("it has the field {key:?} twice")));
        }
    }
    Ok(folded.into())
}
