//! Wraps a deserialiser, so that it converts no value with loss, notes what it skips, and has a limit on depth.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, Unexpected, Visitor};

use super::precheck::{Findings, WRAPPERS, too_deep};
use super::rounding::Number;

/// What all the wrappers of one value share.
pub(super) struct Rules<'de> {
    most_depth: usize,
    /// An unknown field's name is the last text that was read.
    last_text: Cell<&'de str>,
    pub findings: Findings<'de>,
}

impl<'de> Rules<'de> {
    pub fn new(most_depth: usize) -> Self {
        Self { most_depth, last_text: Cell::new(""), findings: Findings::default() }
    }

    pub fn apply<D>(&self, deserializer: D) -> Strict<'_, 'de, D> {
        strict(deserializer, Position { rules: self, depth: 0, wrappers: 0, name: "", wanted: Wanted::Any })
    }
}

/// Where in the value the deserialiser is.
#[derive(Clone, Copy)]
struct Position<'a, 'de> {
    rules: &'a Rules<'de>,
    depth: usize,
    wrappers: usize,
    /// The name of the innermost struct or enum.
    name: Name,
    wanted: Wanted,
}

/// What the type has asked for, where serde would take something else and change its meaning.
#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Any,
    /// The type is not known yet, so serde may cast what it gets.
    Unknown,
    F32,
    F64,
    /// A struct or an enum, whose parts go by name and not by position.
    Named,
}

impl Position<'_, '_> {
    fn wanting(self, wanted: Wanted) -> Self {
        Self { wanted, ..self }
    }

    fn note(self, number: Number) {
        if self.wanted == Wanted::Unknown {
            self.rules.findings.rounding.borrow_mut().read(number);
        }
    }

    fn takes(self, integer: i128) -> bool {
        self.note(Number::Whole(integer));
        match self.wanted {
            Wanted::Any | Wanted::Unknown => true,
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
pub(super) struct Strict<'a, 'de, X> {
    inner: X,
    position: Position<'a, 'de>,
}

fn strict<'a, 'de, X>(inner: X, position: Position<'a, 'de>) -> Strict<'a, 'de, X> {
    Strict { inner, position }
}

macro_rules! deserialize {
    ($wanted:ident: $($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method($($argument,)* strict(visitor, self.position.wanting(Wanted::$wanted)))
        }
    )*};
}

type Name = &'static str;

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Strict<'_, 'de, D> {
    type Error = D::Error;

    deserialize!(Unknown: deserialize_any());
    deserialize!(F32: deserialize_f32());
    deserialize!(F64: deserialize_f64());
    deserialize! {
        Any: deserialize_bool() deserialize_char()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_option() deserialize_unit() deserialize_seq() deserialize_map() deserialize_tuple(len: usize)
        deserialize_unit_struct(name: Name) deserialize_newtype_struct(name: Name)
        deserialize_tuple_struct(name: Name, len: usize)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_identifier(strict(visitor, self.position))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: Name,
        fields: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_struct(
            name,
            fields,
            strict(visitor, Position { name, wanted: Wanted::Named, ..self.position }),
        )
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: Name,
        variants: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_enum(
            name,
            variants,
            strict(visitor, Position { name, wanted: Wanted::Named, ..self.position }),
        )
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        let Position { rules, name, .. } = self.position;
        rules.findings.skipped.borrow_mut().insert((name, rules.last_text.get()));
        self.inner.deserialize_ignored_any(strict(visitor, self.position.wanting(Wanted::Any)))
    }
}

macro_rules! visit {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        fn $method<E: de::Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Strict<'_, 'de, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    visit! {
        visit_none() visit_unit() visit_bool(value: bool) visit_char(value: char) visit_f32(value: f32)
        visit_str(value: &str) visit_bytes(value: &[u8]) visit_borrowed_bytes(value: &'de [u8])
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<V::Value, E> {
        self.position.note(Number::float(value));
        let is_exact = self.position.wanted != Wanted::F32 || f64::from(value as f32) == value;
        if is_exact { self.inner.visit_f64(value) } else { Err(E::invalid_type(Unexpected::Float(value), &self)) }
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<V::Value, E> {
        if self.position.takes(value.into()) {
            self.inner.visit_i64(value)
        } else {
            Err(E::invalid_type(Unexpected::Signed(value), &self))
        }
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<V::Value, E> {
        if self.position.takes(value.into()) {
            self.inner.visit_u64(value)
        } else {
            Err(E::invalid_type(Unexpected::Unsigned(value), &self))
        }
    }

    fn visit_i128<E: de::Error>(self, value: i128) -> Result<V::Value, E> {
        self.position.rules.findings.count_wide(false);
        self.inner.visit_i128(value)
    }

    fn visit_u128<E: de::Error>(self, value: u128) -> Result<V::Value, E> {
        self.position.rules.findings.count_wide(true);
        self.inner.visit_u128(value)
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<V::Value, E> {
        self.position.rules.last_text.set(text);
        self.inner.visit_borrowed_str(text)
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(strict(inner, self.position.unwrapped()?))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(strict(inner, self.position.unwrapped()?))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        if self.position.wanted == Wanted::Named {
            return Err(de::Error::invalid_type(Unexpected::Seq, &self));
        }
        self.inner.visit_seq(strict(access, self.position.deeper()?))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(strict(access, self.position.deeper()?))
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(strict(access, self.position))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Strict<'_, 'de, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(strict(inner, self.position))
    }
}

impl<'de, A: de::SeqAccess<'de>> de::SeqAccess<'de> for Strict<'_, 'de, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(strict(seed, self.position))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: de::MapAccess<'de>> de::MapAccess<'de> for Strict<'_, 'de, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(strict(seed, self.position))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(strict(seed, self.position))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: de::EnumAccess<'de>> de::EnumAccess<'de> for Strict<'a, 'de, A> {
    type Error = A::Error;
    type Variant = Strict<'a, 'de, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        self.inner
            .variant_seed(strict(seed, self.position))
            .map(|(name, variant)| (name, strict(variant, self.position)))
    }
}

impl<'de, A: de::VariantAccess<'de>> de::VariantAccess<'de> for Strict<'_, 'de, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(strict(seed, self.position.deeper()?))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, A::Error> {
        self.inner.tuple_variant(len, strict(visitor, self.position.wanting(Wanted::Any).deeper()?))
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [Name], visitor: V) -> Result<V::Value, A::Error> {
        self.inner.struct_variant(fields, strict(visitor, self.position.deeper()?))
    }
}
