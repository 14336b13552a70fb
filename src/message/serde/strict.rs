//! Wraps a deserialiser, so that it converts no value with loss, notes what it skips, and has a limit on depth.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, Unexpected, Visitor};

use super::survey::{Remarks, WRAPPERS, too_deep};

/// What all the wrappers of one value share.
pub(super) struct Rules<'de> {
    most_depth: usize,
    /// An unknown field's name is the last text that was read.
    last_text: Cell<&'de str>,
    pub remarks: Remarks<'de>,
}

impl<'de> Rules<'de> {
    pub fn new(most_depth: usize) -> Self {
        Self { most_depth, last_text: Cell::new(""), remarks: Remarks::default() }
    }

    pub fn apply<D>(&self, deserializer: D) -> Strict<'_, 'de, D> {
        Strict(deserializer, Place { rules: self, depth: 0, wrappers: 0, name: "", wanted: Wanted::Any })
    }
}

#[derive(Clone, Copy)]
struct Place<'a, 'de> {
    rules: &'a Rules<'de>,
    depth: usize,
    wrappers: usize,
    /// That of the innermost struct or enum.
    name: Name,
    wanted: Wanted,
}

/// What the type has asked for, where serde would take something else and change its meaning.
#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Any,
    F32,
    F64,
    /// A struct or an enum, whose parts go by name and not by position.
    Named,
}

impl Place<'_, '_> {
    fn wanting(self, wanted: Wanted) -> Self {
        Self { wanted, ..self }
    }

    fn takes(self, integer: i128) -> bool {
        match self.wanted {
            Wanted::Any => true,
            Wanted::F32 => integer as f32 as i128 == integer,
            Wanted::F64 => integer as f64 as i128 == integer,
            Wanted::Named => false,
        }
    }

    fn unwrapped<E: de::Error>(self) -> Result<Self, E> {
        match self.rules.most_depth {
            most if self.wrappers / WRAPPERS > most => Err(E::custom(too_deep(most))),
            _ => Ok(Self { wrappers: self.wrappers + 1, ..self }),
        }
    }

    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        match self.rules.most_depth {
            most if self.depth == most => Err(E::custom(too_deep(most))),
            _ => Ok(Self { depth: self.depth + 1, ..self }),
        }
    }
}

/// A deserialiser, or any of the visitors, seeds and accesses that pass between it and a type.
pub(super) struct Strict<'a, 'de, X>(X, Place<'a, 'de>);

macro_rules! deserialize {
    ($wanted:ident: $($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method($($argument,)* Strict(visitor, self.1.wanting(Wanted::$wanted)))
        }
    )*};
}

type Name = &'static str;

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Strict<'_, 'de, D> {
    type Error = D::Error;

    deserialize!(F32: deserialize_f32());
    deserialize!(F64: deserialize_f64());
    deserialize! {
        Any: deserialize_any() deserialize_bool() deserialize_char()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_option() deserialize_unit() deserialize_seq() deserialize_map() deserialize_tuple(len: usize)
        deserialize_unit_struct(name: Name) deserialize_newtype_struct(name: Name)
        deserialize_tuple_struct(name: Name, len: usize)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_identifier(Strict(visitor, self.1))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: Name,
        fields: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_struct(name, fields, Strict(visitor, Place { name, wanted: Wanted::Named, ..self.1 }))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: Name,
        variants: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_enum(name, variants, Strict(visitor, Place { name, wanted: Wanted::Named, ..self.1 }))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        let Place { rules, name, .. } = self.1;
        rules.remarks.skipped.borrow_mut().insert((name, rules.last_text.get()));
        self.0.deserialize_ignored_any(Strict(visitor, self.1.wanting(Wanted::Any)))
    }
}

macro_rules! visit {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        fn $method<E: de::Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.0.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Strict<'_, 'de, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    visit! {
        visit_none() visit_unit() visit_bool(value: bool) visit_char(value: char) visit_f32(value: f32)
        visit_str(value: &str) visit_bytes(value: &[u8]) visit_borrowed_bytes(value: &'de [u8])
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<V::Value, E> {
        let is_exact = self.1.wanted != Wanted::F32 || f64::from(value as f32) == value;
        if is_exact { self.0.visit_f64(value) } else { Err(E::invalid_type(Unexpected::Float(value), &self)) }
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<V::Value, E> {
        if self.1.takes(value.into()) {
            self.0.visit_i64(value)
        } else {
            Err(E::invalid_type(Unexpected::Signed(value), &self))
        }
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<V::Value, E> {
        if self.1.takes(value.into()) {
            self.0.visit_u64(value)
        } else {
            Err(E::invalid_type(Unexpected::Unsigned(value), &self))
        }
    }

    fn visit_i128<E: de::Error>(self, value: i128) -> Result<V::Value, E> {
        self.1.rules.remarks.count_wide(false);
        self.0.visit_i128(value)
    }

    fn visit_u128<E: de::Error>(self, value: u128) -> Result<V::Value, E> {
        self.1.rules.remarks.count_wide(true);
        self.0.visit_u128(value)
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<V::Value, E> {
        self.1.rules.last_text.set(text);
        self.0.visit_borrowed_str(text)
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Strict(inner, self.1.unwrapped()?))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.0.visit_newtype_struct(Strict(inner, self.1.unwrapped()?))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        if self.1.wanted == Wanted::Named {
            return Err(de::Error::invalid_type(Unexpected::Seq, &self));
        }
        self.0.visit_seq(Strict(access, self.1.deeper()?))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Strict(access, self.1.deeper()?))
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.0.visit_enum(Strict(access, self.1))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Strict<'_, 'de, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Strict(inner, self.1))
    }
}

impl<'de, A: de::SeqAccess<'de>> de::SeqAccess<'de> for Strict<'_, 'de, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Strict(seed, self.1))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'de, A: de::MapAccess<'de>> de::MapAccess<'de> for Strict<'_, 'de, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(Strict(seed, self.1))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Strict(seed, self.1))
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'a, 'de, A: de::EnumAccess<'de>> de::EnumAccess<'de> for Strict<'a, 'de, A> {
    type Error = A::Error;
    type Variant = Strict<'a, 'de, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        self.0.variant_seed(Strict(seed, self.1)).map(|(name, variant)| (name, Strict(variant, self.1)))
    }
}

impl<'de, A: de::VariantAccess<'de>> de::VariantAccess<'de> for Strict<'_, 'de, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(Strict(seed, self.1.deeper()?))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, A::Error> {
        self.0.tuple_variant(len, Strict(visitor, self.1.wanting(Wanted::Any).deeper()?))
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [Name], visitor: V) -> Result<V::Value, A::Error> {
        self.0.struct_variant(fields, Strict(visitor, self.1.deeper()?))
    }
}
