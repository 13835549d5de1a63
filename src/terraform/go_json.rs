//! JSON as Go reads it into a struct: a field's name matches in any case, the last of two wins, `null` is as good as nothing, and
//! whatever follows the first value is passed over. A stricter reader could miss a hash that the clients check.

use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// The fields of `T` must have their names in small letters.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    let text = String::from_utf8_lossy(bytes);
    let Folded(value) = Folded::deserialize(&mut serde_json::Deserializer::from_str(&text))?;
    serde_json::from_value(value)
}

/// A value whose fields have their names in small letters. Keys that are data, such as versions, have digits or dots, and stay.
struct Folded(Value);

impl<'de> Deserialize<'de> for Folded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Folding).map(Self)
    }
}

struct Folding;

impl<'de> Visitor<'de> for Folding {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut object: Map<String, Value> = Map::new();
        while let Some((key, Folded(value))) = members.next_entry::<String, Folded>()? {
            let is_field: bool = key.chars().all(|character| character.is_alphabetic() || character == '_');
            // By way of capitals, the long s becomes an s too.
            let key: String = if is_field { key.to_uppercase().to_lowercase() } else { key };
            match (object.get_mut(&key), value) {
                (_, Value::Null) if is_field => {}
                (Some(Value::Object(earlier)), Value::Object(more)) if is_field => earlier.extend(more),
                (_, value) => _ = object.insert(key, value),
            }
        }
        Ok(object.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element::<Folded>().transpose()).map(|item| Ok(item?.0)).collect()
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
}
