//! Makes a type `Data` through rkyv's derives.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::{Attribute, Data, DeriveInput, Error, Field, Fields, Generics, Ident, Result, Type, parse_quote};

/// Takes rkyv's attributes off `item`.
pub fn by_rkyv(item: &mut DeriveInput, name: &str) -> Result<TokenStream> {
    // rkyv derives from a copy, so that the user's own item keeps its types as they were written.
    let mut copy = item.clone();
    let checks = check_fields(&mut copy);
    let (layout, data, traits) = (layout(&copy, name)?, data(&copy), standard_traits(&copy));
    let derives = rkyv_derives(&mut copy);
    drop_rkyv_attributes(item);
    Ok(quote! {
        #checks
        #derives
        #[::conga::__private::erase]
        #copy
        #layout
        #data
        #traits
    })
}

/// Whether one of rkyv's attributes has any of these words.
fn has_rkyv_option(attributes: &[Attribute], words: &[&str]) -> bool {
    let mut of_rkyv = attributes.iter().filter(|attribute| attribute.path().is_ident("rkyv"));
    of_rkyv.any(|attribute| mentions(attribute.to_token_stream(), &|ident| words.iter().any(|word| ident == word)))
}

/// The types that must be `Data` for a generic item to be: its fields that depend on a parameter, or if such a field
/// contains the item itself, the parameters in it.
fn generic_parts(item: &DeriveInput) -> Vec<Type> {
    let mut parts = Vec::new();
    for Field { ty, .. } in fields(&mut item.data.clone()) {
        let has = |wanted: &Ident| mentions(ty.to_token_stream(), &|ident| ident == wanted);
        let parameters: Vec<_> = item.generics.type_params().map(|each| &each.ident).filter(|each| has(each)).collect();
        if has(&item.ident) || has(&format_ident!("Self")) {
            parts.extend(parameters.iter().map(|parameter| -> Type { parse_quote!(#parameter) }));
        } else if !parameters.is_empty() {
            parts.push(ty.clone());
        }
    }
    parts
}

fn with_data_bounds(item: &DeriveInput) -> Generics {
    let mut generics = item.generics.clone();
    let bounds = generic_parts(item).into_iter().map(|ty| -> syn::WherePredicate { parse_quote!(#ty: ::conga::Data) });
    generics.make_where_clause().predicates.extend(bounds);
    generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!('static)));
    generics
}

fn data(item: &DeriveInput) -> TokenStream {
    let (ident, generics) = (&item.ident, with_data_bounds(item));
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let (archived, resolver) = (quote!(::conga::rkyv::Archived<Self>), quote!(::conga::rkyv::Resolver<Self>));
    let is_copy = match &item.data {
        Data::Struct(data) if data.fields.iter().all(|field| !has_rkyv_option(&field.attrs, &["with"])) => {
            let (types, members): (Vec<_>, Vec<_>) =
                data.fields.iter().map(|field| &field.ty).zip(data.fields.members()).unzip();
            quote! {
                ::std::mem::size_of::<Self>() == 0 #(+ ::std::mem::size_of::<#types>())*
                    && ::std::mem::size_of::<Self>() == ::std::mem::size_of::<#archived>()
                    #(&& <#types as ::conga::Data>::COPY.is_enabled()
                        && ::std::mem::offset_of!(Self, #members) == ::std::mem::offset_of!(#archived, #members))*
            }
        }
        _ => quote!(false),
    };
    quote! {
        impl #parameters ::conga::Data for #ident #arguments #bounds {
            type Archived = #archived;
            type Resolver = #resolver;

            // SAFETY: `#is_copy` holds only if the type has no padding and is as large as its archive, and each field
            // has the same bytes as its archive at the same offset. So a value's bytes are its archive.
            const COPY: ::conga::rkyv::traits::CopyOptimization<Self> =
                unsafe { ::conga::rkyv::traits::CopyOptimization::enable_if(#is_copy) };

            #[inline]
            fn archive_parts<__S: ::conga::__private::Encode + ?Sized>(
                this: &Self,
                encoder: &mut __S,
            ) -> ::std::result::Result<#resolver, ::conga::rkyv::rancor::BoxedError> {
                ::conga::rkyv::Serialize::serialize(this, encoder)
            }

            #[inline]
            fn archive_into(this: &Self, resolver: #resolver, out: ::conga::rkyv::Place<#archived>) {
                ::conga::rkyv::Archive::resolve(this, resolver, out);
            }

            #[inline]
            fn from_archive<__D: ::conga::__private::Decode + ?Sized>(
                archived: &#archived,
                decoder: &mut __D,
            ) -> ::std::result::Result<Self, ::conga::rkyv::rancor::BoxedError> {
                ::conga::rkyv::Deserialize::deserialize(archived, decoder)
            }
        }
    }
}

/// The archive prints, hashes and compares as its type does, if that does. So it can be a map's key.
fn standard_traits(item: &DeriveInput) -> TokenStream {
    if has_rkyv_option(&item.attrs, &["archived", "as"]) {
        return TokenStream::new();
    }
    let (ident, archived) = (&item.ident, format_ident!("Archived{}", item.ident));
    let arguments = item.generics.split_for_impl().1;
    let (native, private) = (quote!(#ident #arguments), quote!(::conga::__private));
    let [this, other] = [quote!(self), quote!(other)].map(|archived| quote!(#private::as_key::<#native>(#archived)));
    let traits = [
        (
            quote!(::std::fmt::Debug),
            &["Debug"][..],
            quote! {
                fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                    #private::print::<#native>(self, f)
                }
            },
        ),
        (
            quote!(::std::hash::Hash),
            &["Hash"],
            quote!(fn hash<__H: ::std::hash::Hasher>(&self, state: &mut __H) { #private::hash_key(&#this, state) }),
        ),
        (quote!(::std::cmp::PartialEq), &["PartialEq"], quote!(fn eq(&self, other: &Self) -> bool { #this == #other })),
        (quote!(::std::cmp::Eq), &["PartialEq", "Eq"], quote!()),
        (
            quote!(::std::cmp::PartialOrd),
            &["PartialEq", "PartialOrd"],
            quote! {
                fn partial_cmp(&self, other: &Self) -> ::std::option::Option<::std::cmp::Ordering> {
                    ::std::cmp::PartialOrd::partial_cmp(&#this, &#other)
                }
            },
        ),
        (
            quote!(::std::cmp::Ord),
            &["PartialEq", "Eq", "PartialOrd", "Ord"],
            quote!(fn cmp(&self, other: &Self) -> ::std::cmp::Ordering { ::std::cmp::Ord::cmp(&#this, &#other) }),
        ),
    ];
    let wanted = traits.into_iter().filter(|(_, derived, _)| !has_rkyv_option(&item.attrs, derived));
    let implement = |(name, _, method): (TokenStream, _, TokenStream)| {
        let mut generics = with_data_bounds(item);
        // With a lifetime in it, a bound that does not hold leaves the implementation out, and is no error.
        generics.make_where_clause().predicates.push(parse_quote!(for<'__a> #native: #name));
        let ((parameters, _, bounds), inline) =
            (generics.split_for_impl(), (!method.is_empty()).then(|| quote!(#[inline])));
        quote! {
            #[automatically_derived]
            #[allow(clippy::non_canonical_partial_ord_impl)]
            impl #parameters #name for #archived #arguments #bounds { #inline #method }
        }
    };
    wanted.map(implement).collect()
}

fn mentions(tokens: TokenStream, wanted: &dyn Fn(&Ident) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => wanted(&ident),
        TokenTree::Group(group) => mentions(group.stream(), wanted),
        _ => false,
    })
}

fn fields(data: &mut Data) -> Vec<&mut Field> {
    match data {
        Data::Struct(data) => data.fields.iter_mut().collect(),
        Data::Enum(data) => data.variants.iter_mut().flat_map(|variant| &mut variant.fields).collect(),
        Data::Union(_) => Vec::new(),
    }
}

/// Makes each field's type depend on a constant that compiles only if the type can travel. The compiler says nothing
/// more of a type that depends on an error, so a bad field gives one error, and not one for each use in rkyv's code.
fn check_fields(item: &mut DeriveInput) -> TokenStream {
    // A constant cannot name a parameter, and one that names the message might depend on itself.
    let mut barred = vec![item.ident.clone(), format_ident!("Self")];
    barred.extend(item.generics.type_params().map(|parameter| parameter.ident.clone()));
    barred.extend(item.generics.const_params().map(|parameter| parameter.ident.clone()));
    let mut checks = TokenStream::new();
    for (place, Field { ty, .. }) in fields(&mut item.data).into_iter().enumerate() {
        if !mentions(ty.to_token_stream(), &|ident| barred.contains(ident)) {
            let check = format_ident!("__{}_FIELD_{}", item.ident, place, span = Span::call_site());
            checks.extend(quote! {
                #[allow(non_upper_case_globals)]
                const #check: usize = ::conga::__private::message_field::<#ty>();
            });
            *ty = parse_quote!(::conga::__private::Checked<#ty, #check>);
        }
    }
    checks
}

fn drop_rkyv_attributes(item: &mut DeriveInput) {
    let strip = |attributes: &mut Vec<Attribute>| attributes.retain(|attribute| !attribute.path().is_ident("rkyv"));
    strip(&mut item.attrs);
    if let Data::Enum(data) = &mut item.data {
        data.variants.iter_mut().for_each(|variant| strip(&mut variant.attrs));
    }
    fields(&mut item.data).into_iter().for_each(|field| strip(&mut field.attrs));
}

/// rkyv bounds its impls on every field's type, which never resolves for a recursive one. Only its generic
/// parts are bounded here.
fn rkyv_derives(item: &mut DeriveInput) -> TokenStream {
    let (is_its_own_archive, parameters) = (has_rkyv_option(&item.attrs, &["as"]), generic_parts(item));
    for field in fields(&mut item.data) {
        if !has_rkyv_option(&field.attrs, &["with"]) && !is_its_own_archive {
            field.attrs.push(parse_quote!(#[rkyv(with = ::conga::__private::AsData)]));
        }
        field.attrs.push(parse_quote!(#[rkyv(omit_bounds)]));
    }
    quote! {
        #[derive(::conga::rkyv::Archive, ::conga::rkyv::Serialize, ::conga::rkyv::Deserialize)]
        #[rkyv(
            crate = ::conga::rkyv,
            archive_bounds(#(#parameters: ::conga::Data),*),
            serialize_bounds(__S: ::conga::__private::Encode, #(#parameters: ::conga::Data),*),
            deserialize_bounds(__D: ::conga::__private::Decode, #(#parameters: ::conga::Data),*),
            bytecheck(bounds(
                __C: ::conga::__private::Check,
                #(<#parameters as ::conga::Data>::Archived: ::conga::rkyv::bytecheck::CheckBytes<__C>),*
            )),
        )]
    }
}

fn layout(item: &DeriveInput, name: &str) -> Result<TokenStream> {
    let describe = |fields: &Fields| -> TokenStream {
        let each = fields.iter().zip(fields.members()).map(|(field, member)| {
            let (name, ty) = (member.to_token_stream().to_string(), &field.ty);
            quote!(shape.word(#name); shape.of::<#ty>();)
        });
        each.collect()
    };
    let body = match &item.data {
        Data::Struct(data) => describe(&data.fields),
        Data::Enum(data) => {
            let each = data.variants.iter().map(|variant| {
                let discriminant = variant.discriminant.as_ref().map(|(_, value)| value.to_token_stream());
                let (label, fields) =
                    (format!("|{}={}", variant.ident, quote!(#discriminant)), describe(&variant.fields));
                quote!(shape.word(#label); #fields)
            });
            each.collect()
        }
        Data::Union(_) => return Err(Error::new_spanned(&item.ident, "a message is a struct or an enum")),
    };
    let types: Vec<Type> = fields(&mut item.data.clone()).into_iter().map(|field| field.ty.clone()).collect();
    let footprint = if item.generics.params.is_empty() {
        quote! {
            static FOOTPRINT: ::conga::__private::Cached = ::conga::__private::Cached::new();
            FOOTPRINT.get(<Self as ::conga::__private::Layout>::measure) as usize
        }
    } else {
        quote!(<Self as ::conga::__private::Layout>::measure_once())
    };
    let generics = with_data_bounds(item);
    let (ident, (parameters, arguments, bounds)) = (&item.ident, generics.split_for_impl());
    Ok(quote! {
        impl #parameters ::conga::__private::Layout for #ident #arguments #bounds {
            const BYTES: usize = ::std::mem::size_of::<Self>();
            const IS_FLAT: bool = true #(&& <#types as ::conga::__private::Layout>::IS_FLAT)*;

            #[inline]
            fn footprint() -> usize {
                #footprint
            }

            fn describe(shape: &mut ::conga::__private::Shape) {
                shape.word(#name);
                #body
            }
        }
    })
}
