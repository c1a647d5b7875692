"""The works that a methods paragraph can cite. Encoders are cited from their weight records."""

CITATIONS = {
    "BACH": "Aresta et al. (2019). BACH: grand challenge on breast cancer histology images. "
    "Medical Image Analysis 56, 122–139.",
    "BreakHis": "Spanhol et al. (2016). A dataset for breast cancer histopathological image "
    "classification. IEEE Transactions on Biomedical Engineering 63(7), 1455–1462.",
    "vahadane": "Vahadane et al. (2016). Structure-preserving color normalization and sparse stain "
    "separation for histological images. IEEE Transactions on Medical Imaging 35(8), 1962–1971.",
    "macenko": "Macenko et al. (2009). A method for normalizing histology slides for quantitative "
    "analysis. IEEE International Symposium on Biomedical Imaging, 1107–1110.",
    "reinhard": "Reinhard et al. (2001). Color transfer between images. IEEE Computer Graphics and "
    "Applications 21(5).",
    "multi-scale": "Tong, Sha and Wang (2019). Improving classification of breast cancer by "
    "utilizing the image pyramids of whole-slide imaging and multi-scale convolutional neural "
    "networks.",
    "attention": "Ilse, Tomczak and Welling (2018). Attention-based deep multiple instance "
    "learning. International Conference on Machine Learning, 2127–2136.",
    "C-index": "Harrell et al. (1982). Evaluating the yield of medical tests. JAMA 247(18), "
    "2543–2546.",
    "Kaplan-Meier": "Kaplan and Meier (1958). Nonparametric estimation from incomplete "
    "observations. Journal of the American Statistical Association 53(282), 457–481.",
    "Cox": "Cox (1972). Regression models and life-tables. Journal of the Royal Statistical "
    "Society, Series B 34(2), 187–220.",
    "weighted kappa": "Cohen (1968). Weighted kappa: nominal scale agreement with provision for "
    "scaled disagreement or partial credit. Psychological Bulletin 70(4), 213–220.",
    "LoRA": "Hu et al. (2022). LoRA: low-rank adaptation of large language models. International "
    "Conference on Learning Representations.",
    "temperature": "Guo et al. (2017). On calibration of modern neural networks. International "
    "Conference on Machine Learning, 1321–1330.",
    "clustered proportion": "Korn and Graubard (1998). Confidence intervals for proportions with "
    "small expected number of positive counts estimated from survey data. Survey Methodology "
    "24(2), 193–201.",
    "AUC score interval": "Newcombe (2006). Confidence intervals for an effect size measure based "
    "on the Mann–Whitney statistic. Part 2: asymptotic methods and evaluation. Statistics in "
    "Medicine 25(4), 559–573.",
    "clustered AUC": "Obuchowski (1997). Nonparametric analysis of clustered ROC curve data. "
    "Biometrics 53(2), 567–578.",
}


class Bibliography(list[str]):
    def cite(self, work: str) -> str:
        """Returns a marker such as `[2]`. `work` is a key of CITATIONS, or a full reference."""
        reference = CITATIONS.get(work, work)
        if reference not in self:
            self.append(reference)
        return f"[{self.index(reference) + 1}]"
