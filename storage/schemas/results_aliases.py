"""The headers and labels of Meta and Google Ads exports in English, Spanish and Portuguese, and the main ones
in French and German. To support another header, add it here.

In `HEADER_ALIASES`, `|` separates aliases of equal priority. Each further string has a lower priority, and is
used only if no earlier one matches. Matching ignores case, accents, punctuation and a currency suffix.
"""

HEADER_ALIASES: dict[str, tuple[str, ...]] = {
    "spend": (
        "Amount spent|Spent|Importe gastado|Monto gastado|Valor usado|Valor gasto|Montante gasto"
        "|Quantia gasta"
        "|Montant dépensé|Ausgegebener Betrag",
        "Cost|Costo|Coste|Custo|Coût|Kosten|Total spent|Total spend|Ad spend|Gasto|Inversión|Investimento",
    ),
    "results": (
        "Conversions|Conv.|Conversiones|Conversões|Results|Resultados|Résultats|Ergebnisse"
        "|Total conversion|Total conversions|Approved conversion"
        "|Leads|Website leads|On-Facebook leads|Meta leads|Clientes potenciales|Cadastros"
        "|Purchases|Website purchases|Compras|Compras en el sitio web|Compras no site"
        "|App installs|Mobile app installs|Instalaciones de la app|Instalações do app"
        "|Registrations completed|Registros completados|Registros concluídos"
        "|Messaging conversations started|Conversaciones con mensajes iniciadas|Conversas por mensagem iniciadas",
        "Converted clicks|Conv. (1-per-click)|Clics con conversión|Cliques convertidos",
        "All conv.|All conversions|Conv. (many-per-click)|Todas las conversiones|Todas las conv."
        "|Todas as conversões|Todas as conv.",
    ),
    "result_type": (
        "Result indicator|Results indicator|Indicador de resultado|Indicador de resultados"
        "|Indicateur de résultats|Ergebnisindikator",
        "Tipo de resultado|Tipo de resultados|Type de résultat|Ergebnistyp",
    ),
    "currency": ("Currency code|Account currency|Divisa|Moneda|Código de moneda|Moeda|Código da moeda",),
    "impressions": ("Impr.|Impresiones|Impressões|Impressionen",),
    "clicks": (
        "Link clicks|Clics en el enlace|Cliques no link|Cliques na ligação|Clics|Cliques|Klicks",
        "Clicks (all)|Clics (todos)|Cliques (todos)",
        "Unique link clicks|Clics únicos en el enlace|Cliques no link únicos",
        "Interactions|Interacciones|Interações",
    ),
    "day": ("Día|Jour", "Date|Fecha|Data|Datum", "Timestamp"),
    "start": (
        "Reporting starts|Reporting start|Inicio del informe|Início dos relatórios|Início do relatório"
        "|Début des rapports|Berichtsstart|Date start",
    ),
    "end": (
        "Reporting ends|Reporting end|Fin del informe|Término dos relatórios|Encerramento dos relatórios"
        "|Fim dos relatórios|Término do relatório|Fin des rapports|Berichtsende|Date stop",
    ),
    "account": ("Account name|Nombre de la cuenta|Cuenta|Nome da conta|Conta",),
    "campaign": (
        "Campaign name|Nombre de la campaña|Campaña|Nome da campanha|Campanha|Nom de la campagne|Campagne"
        "|Kampagnenname|Kampagne",
        "Campaign ID|xyz_campaign_id|Identificador de la campaña|Identificação da campanha",
    ),
    "ad_set": (
        "Ad set name|Advert set name|Nombre del conjunto de anuncios|Conjunto de anuncios"
        "|Nome do conjunto de anúncios|Nom de l'ensemble de publicités|Name der Anzeigengruppe",
    ),
    "ad_group": ("Ad group name|Grupo de anuncios|Groupe d'annonces|Anzeigengruppe",),
    "ad": ("Ad name|Advert name|Nombre del anuncio|Anuncio|Nome do anúncio|Nom de la publicité|Name der Anzeige",),
    "message": ("Text|Body|Primary text|Body (ad settings)|Texto|Texto principal",),
    "headline": ("Headline (ad settings)|Título",),
    "video": ("Video name|Image, video and slideshow|Imagen, video y presentación|Imagem, vídeo e apresentação",),
    "audience": ("Audience segment|Audience segments|Público|Segmento de público|Segmentos de público",),
    "interest": ("Interests|Intereses|Interesses",),
    "keyword": ("Search keyword|Palabra clave|Palabra clave de búsqueda|Palavra-chave|Palavra-chave de pesquisa",),
    "search_term": ("Término de búsqueda|Termo de pesquisa",),
    "age": ("Age range|Edad|Idade|Faixa etária|Alter",),
    "gender": ("Sex|Sexo|Género|Genre|Geschlecht",),
    "country": ("Country/Territory|País|País/territorio|Pays|Land",),
    "region": ("Región|Região|DMA region",),
    "platform": ("Publisher platform|Plataforma|Plateforme|Plattform",),
    "network": ("Network (with search partners)|Red|Rede",),
    "placement": ("Platform position|Ubicación|Posicionamento|Platzierung",),
    "device": (
        "Impression device|Dispositivo|Dispositivo de impresión|Dispositivo de impressão|Appareil|Gerät",
        "Device platform|Plataforma del dispositivo|Plataforma do dispositivo",
    ),
}

# The reporting period in Meta's older exports. Google uses the same headers for a campaign's schedule.
LEGACY_PERIOD_HEADERS = {
    "start": "Start date|Fecha de inicio|Data de início|Date de début|Startdatum",
    "end": "End date|Fecha de finalización|Data de término|Date de fin|Enddatum",
}

# The default result type, from the header of the results column. Any other header is itself the type.
HEADERS_BY_RESULT_TYPE = {
    "results": "Results|Resultados|Résultats|Ergebnisse",
    "conversions": "Conversions|Conv.|Conversiones|Conversões",
    "leads": "Leads|Clientes potenciales|Cadastros",
    "purchases": "Purchases|Compras",
}

# Exports from different networks never report the same spend.
SPEND_HEADERS_BY_NETWORK = {"Meta": HEADER_ALIASES["spend"][0], "Google": "Cost|Costo|Coste|Custo|Coût|Kosten"}

# A column whose normalized header has one of these words is an attribute or a date, not a breakdown.
DESCRIPTIVE_PATTERN = (
    "status|state|delivery|budget|bid|bidding|attribution|link|url|edit|ranking|starts|ends|start|end|date"
    "|week|month|quarter|year|created|score|indicator|strength"
    "|estado|entrega|presupuesto|puja|atribución|enlace|inicio|fin|finalización|fecha|semana|mes|clasificación"
    "|veiculação|orçamento|lance|lances|atribuição|início|término|data|mês|classificação|edição"
)

PERIOD_COLUMNS = ("week", "month", "quarter", "year", "semana", "mes", "mês", "trimestre", "año", "ano")

CURRENCY_CODES = {"€": "EUR", "£": "GBP", "R$": "BRL", "₹": "INR", "US$": "USD"}

DASH_PATTERN = "[-\u2013\u2014]+"
ALL_PATTERN = r"all|todos|todas|todo|tudo|tous|alle"  # a subtotal's value in a column that it aggregates
TOTAL_PATTERN = (
    "(grand |sub-?)?(totals?|totales|totais|gesamt|summe)( general| geral)?( ?[:\u2013\u2014-].*)?"
    r"|(total )?(results from|resultados de) \d.*"
)
